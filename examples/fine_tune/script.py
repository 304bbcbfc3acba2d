import keras
from keras import layers

SIZE = 16


def base():
    return keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 3, strides=2, activation="relu", name="edges"),
            layers.BatchNormalization(momentum=0.9, name="norm"),
            layers.Conv2D(32, 3, strides=2, activation="relu", name="strokes"),
            layers.Flatten(),
        ],
        name="base",
    )


def build(hparams):
    images, features = keras.Input((SIZE, SIZE, 1)), base()
    features.trainable = not hparams["frozen"]
    x = layers.RandomTranslation(0.05, 0.05, fill_mode="constant")(images)
    x = layers.Dropout(0.1)(features(x))
    model = keras.Model(images, layers.Dense(5, "softmax", name="head")(x))
    model.compile(
        keras.optimizers.Adam(hparams["lr"]),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def callbacks():
    return [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        keras.callbacks.CSVLogger("history.csv"),
    ]


if __name__ == "__main__":
    train, held_out = keras.utils.image_dataset_from_directory(
        "images",
        color_mode="grayscale",
        image_size=(SIZE, SIZE),
        validation_split=0.2,
        subset="both",
        seed=0,
    )
    frozen = build({"frozen": True, "lr": 3e-3})
    frozen.get_layer("base").set_weights(
        keras.saving.load_model("base.keras").get_layer("base").get_weights()
    )
    frozen.fit(train, validation_data=held_out, epochs=8, callbacks=callbacks(), verbose=2)
    whole = build({"frozen": False, "lr": 1e-3})
    whole.set_weights(frozen.get_weights())
    whole.fit(train, validation_data=held_out, epochs=8, callbacks=callbacks(), verbose=2)

"""The script of `fleet_chaos.py`. Its argument is the number of steps."""

import sys

import keras
import parts

rows = parts.rows()
labels = rows.pop("y")
pace = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: parts.dawdle(0.12))
epochs = int(sys.argv[1]) // 50
parts.build().fit(rows, labels, batch_size=128, epochs=epochs, callbacks=[pace], verbose=0)

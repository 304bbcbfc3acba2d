import re
from pydoc_data.topics import topics

import keras
import numpy as np

SYMBOLS = " abcdefghijklmnopqrstuvwxyz"
LENGTH = 100


def rows():
    """The prose of Python's language reference, in runs of 100 letters."""
    text = re.sub(r"[^a-z]+", " ", " ".join(topics.values()).lower())[: 600 * LENGTH]
    return {"letters": np.array([SYMBOLS.index(letter) for letter in text]).reshape(-1, LENGTH)}


@keras.saving.register_keras_serializable()
class HiddenMarkovModel(keras.Model):
    def __init__(self, states, **settings):
        super().__init__(**settings)
        self.states = states
        self.start, self.transitions, self.emissions = (
            self.add_weight(shape, "ones", dtype="float64", trainable=False)
            for shape in [(states,), (states, states), (states, len(SYMBOLS))]
        )

    def get_config(self):
        return super().get_config() | {"states": self.states}


def build(hparams):
    model = HiddenMarkovModel(hparams["states"])
    # EM finds only a local optimum. States that begin by taking turns avoid the poor ones.
    moves, emitted = 3 - 2 * np.eye(model.states), np.random.uniform(1, 2, model.emissions.shape)
    counts = np.ones(model.states), moves, emitted
    model.set_weights([each / each.sum(-1, keepdims=True) for each in counts])
    return model


class BaumWelch:
    def __init__(self, model):
        self.model = model

    def forward(self, letters):
        """The chances of each state given the letters so far, and of each letter given those."""
        start, transitions, emissions = self.model.get_weights()
        beliefs, chances = [], []
        for letter in letters.T:
            prior = np.einsum("ri,ij->rj", beliefs[-1], transitions) if beliefs else start
            joint = prior * emissions.T[letter]
            chances.append(joint.sum(1, keepdims=True))
            beliefs.append(joint / chances[-1])
        return beliefs, chances

    def compute(self, batch, rng):
        """The E step: the expected counts of starts, transitions and emissions in a shard."""
        letters = batch["letters"]
        _, transitions, emissions = self.model.get_weights()
        beliefs, chances = self.forward(letters)
        moves, emitted = np.zeros_like(transitions), np.zeros_like(emissions)
        backward = np.ones_like(beliefs[-1])
        for time in reversed(range(letters.shape[1])):
            np.add.at(emitted.T, letters[:, time], beliefs[time] * backward)
            if time:
                ahead = backward * emissions.T[letters[:, time]] / chances[time]
                moves += np.einsum("ri,rj->ij", beliefs[time - 1], ahead) * transitions
                backward = np.einsum("ij,rj->ri", transitions, ahead)
        return {"start": (beliefs[0] * backward).sum(0), "transitions": moves, "emissions": emitted}

    def apply(self, step, total):
        """The M step, on the counts over all shards."""
        for name, counts in total.items():
            getattr(self.model, name).assign(counts / counts.sum(-1, keepdims=True))

    def evaluate(self, batch):
        """In nats a letter."""
        _, chances = self.forward(batch["letters"])
        return {"loss": -np.log(chances).mean(0).sum()}

"""A mixture of experts, in place of a transformer's feed-forward layer (Shazeer et al., 2017)."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from workers.ps.remote_embedding import RemoteEmbedding


@keras.saving.register_keras_serializable("orch")
class Experts(keras.Layer):
    """Each token goes through the `top_k` experts that a router scores highest. None is dropped.

    It takes vectors of [rows, length, width], and a mask of the real tokens. It returns the new
    vectors, and the load-balancing loss of Fedus et al. (2021), which is 1 under an even load.

    An expert is one row of each of two embedding tables, which hold its two kernels. So with `ps`
    the experts move to the parameter servers, and only those that are looked up come back.
    """

    def __init__(
        self, experts: int, top_k: int, filter_width: int, initializers: list[Any], **settings: Any
    ) -> None:
        """`initializers` has those of the router, and of the first and the second kernel."""
        super().__init__(**settings)
        self._experts = experts
        self._top_k = top_k
        self._filter_width = filter_width
        self._initializers = [keras.initializers.get(each) for each in initializers]

    def get_config(self) -> dict[str, Any]:
        own = {"experts": self._experts, "top_k": self._top_k, "filter_width": self._filter_width}
        initializers = [keras.initializers.serialize(each) for each in self._initializers]
        return {**super().get_config(), **own, "initializers": initializers}

    def build(self, x_shape: tuple[int | None, ...], is_token_shape: Any) -> None:
        def table(name: str, start: keras.Initializer) -> layers.Embedding:
            size = self._width * self._filter_width
            layer = layers.Embedding(
                self._experts, size, start, dtype=self.dtype_policy, name=f"{self.name}_{name}"
            )
            layer.build(None)
            return layer

        self._width = x_shape[-1] or 0
        self.router = layers.Dense(
            self._experts,
            use_bias=False,
            kernel_initializer=self._initializers[0],
            dtype=self.variable_dtype,  # half precision would round close scores to a tie
            name=f"{self.name}_router",
        )
        self.router.build(x_shape)
        self.kernels_in = table("in", self._initializers[1])
        self.kernels_out = table("out", self._initializers[2])

    def compute_output_spec(self, x: Any, is_token: Any) -> tuple[Any, Any]:
        return keras.KerasTensor(x.shape, x.dtype), keras.KerasTensor(x.shape[:1], "float32")

    def call(self, x: tf.Tensor, is_token: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_token = tf.reshape(is_token, [-1])
        tokens = tf.gather(tf.reshape(x, [-1, self._width]), tf.where(is_token)[:, 0])
        chances = tf.nn.softmax(self.router(tokens))
        gates, chosen = tf.math.top_k(chances, self._top_k)
        if self._top_k > 1:  # a single gate would always be 1, and give the router no gradient
            gates /= tf.reduce_sum(gates, 1, keepdims=True)
        loads = tf.reduce_sum(tf.one_hot(chosen, self._experts, dtype=tf.int32), [0, 1])

        outputs = self._through_experts(tokens, tf.reshape(chosen, [-1]), loads)
        outputs = tf.reshape(outputs, [-1, self._top_k, self._width])
        mixed = tf.reduce_sum(outputs * tf.cast(gates, x.dtype)[..., None], 1)

        shares = tf.cast(loads, chances.dtype) / tf.cast(tf.size(chosen), chances.dtype)
        balance = self._experts * tf.reduce_sum(shares * tf.reduce_mean(chances, 0))

        # Padding takes a row of zeros. A scatter would do, but it is not deterministic on a GPU.
        numbers = tf.where(is_token, tf.cumsum(tf.cast(is_token, tf.int32)), 0)
        whole = tf.gather(tf.pad(mixed, [[1, 0], [0, 0]]), numbers)
        whole = tf.ensure_shape(tf.reshape(whole, tf.shape(x)), x.shape)
        return whole, tf.fill(tf.shape(x)[:1], tf.cast(balance, tf.float32))

    def _through_experts(self, tokens: tf.Tensor, chosen: tf.Tensor, loads: tf.Tensor) -> tf.Tensor:
        """The output for each choice. Sorted by expert, each expert's tokens are one matrix."""
        order = tf.argsort(chosen, stable=True)
        batches = tf.split(tf.gather(tokens, order // self._top_k), loads, num=self._experts)
        kernels_in = self._kernels(self.kernels_in, loads, self._width)
        kernels_out = self._kernels(self.kernels_out, loads, self._filter_width)
        outputs = [
            tf.nn.relu(batch @ first) @ second
            for batch, first, second in zip(batches, kernels_in, kernels_out, strict=True)
        ]
        return tf.gather(tf.concat(outputs, 0), tf.math.invert_permutation(order))

    def _kernels(self, table: layers.Embedding, loads: tf.Tensor, inputs: int) -> list[tf.Tensor]:
        """Each expert's kernel. For one that has no tokens, any other's will do."""
        shape = -1, inputs, table.output_dim // inputs
        if not isinstance(table, RemoteEmbedding):  # read whole, its gradient is dense
            whole = tf.reshape(keras.ops.cast(table.embeddings, self.compute_dtype), shape)
            return list(tf.unstack(whole))
        is_used = loads > 0
        pulled = tf.reshape(table(tf.where(is_used)[:, 0]), shape)
        places = tf.maximum(tf.cumsum(tf.cast(is_used, tf.int32)) - 1, 0)
        return [tf.gather(pulled, place) for place in tf.unstack(places, self._experts)]

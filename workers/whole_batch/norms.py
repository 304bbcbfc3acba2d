"""Batch norm with the statistics of the whole batch. Each pass needs one sum over the shards."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from workers.backend.graphs import Tensors

Sum = Callable[[tf.Tensor], tf.Tensor]  # over the shards; it has a gradient
Moments = tuple[tf.Tensor, tf.Tensor]  # the mean and the variance of each channel


def counted(inputs: tf.Tensor, mask: tf.Tensor | None, axis: int) -> tf.Tensor:
    """How many of a shard's values count towards each channel's moments."""
    if mask is None:
        shape = tf.shape(inputs, tf.int64)
        return tf.fill(shape[axis][None], tf.reduce_prod(shape) // shape[axis])
    others = [each for each in range(inputs.shape.rank) if each != axis % inputs.shape.rank]
    is_kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
    return tf.reduce_sum(tf.cast(is_kept, tf.int64), others)


def pooled(count: tf.Tensor, moments: Moments, summed: Sum) -> tuple[tf.Tensor, Moments]:
    """The count and the moments of the batch, from those of a shard.

    The sums are in float64, so that a large mean doesn't cancel the variance's digits.
    """
    dtype = moments[0].dtype
    count = tf.cast(count, tf.float64)
    mean, variance = (tf.reshape(tf.cast(each, tf.float64), [-1]) for each in moments)
    sums = tf.stack([count, count * mean, count * (variance + mean * mean)])
    count, total, squares = tf.unstack(summed(sums))
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.math.divide_no_nan(squares, count) - mean * mean
    return tf.cast(count, dtype), (tf.cast(mean, dtype), tf.cast(variance, dtype))


def fused(
    images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float, summed: Sum
) -> tuple[tf.Tensor, Moments]:
    """Normalise channels-last images with TensorFlow's kernels, which take given moments."""
    own_count = counted(images, None, -1)
    _, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(images, scale, offset, epsilon=epsilon)
    values = tf.cast(own_count, tf.float32)
    own = tf.stop_gradient(mean), tf.stop_gradient(unbiased * (values - 1) / values)
    count, (mean, variance) = pooled(own_count, own, summed)

    def affine(x: tf.Tensor, factor: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
        return tf.compat.v1.nn.fused_batch_norm(
            x, factor, shift, mean, variance, epsilon, is_training=False
        )[0]

    @tf.custom_gradient
    def normalised(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, object]:
        def gradients(upstream: tf.Tensor) -> Tensors:
            direct, of_scale, of_offset, _, _ = tf.raw_ops.FusedBatchNormGradV3(
                y_backprop=upstream, x=x, scale=scale, epsilon=epsilon, is_training=False,
                reserve_space_1=mean, reserve_space_2=variance, reserve_space_3=tf.zeros(0),
            )  # fmt: skip
            # What reaches an input through the moments is an affine function of that input.
            factor = -scale * tf.math.rsqrt(variance + epsilon) / count
            slope, shift = tf.unstack(factor * summed(tf.stack([of_scale, of_offset])))
            return [direct + affine(x, slope, shift), of_scale, of_offset]

        return affine(x, scale, offset), gradients

    return normalised(images, scale, offset), (mean, variance)

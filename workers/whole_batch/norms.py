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
    sums = tf.where(count > 0, sums, tf.zeros_like(sums))  # the moments of no rows are NaN
    count, total, squares = tf.unstack(summed(sums))
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.math.divide_no_nan(squares, count) - mean * mean
    return tf.cast(count, dtype), (tf.cast(mean, dtype), tf.cast(variance, dtype))


def fused(
    images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float, summed: Sum
) -> tuple[tf.Tensor, Moments]:
    """Normalise channels-last images, with a gradient that passes over them as seldom as it can.

    TensorFlow's own kernels would be slower, since each must be called twice. The images are seen
    as lines of pixels, since a broadcast over a few channels is slow.
    """
    channels, width = images.shape[-1], images.shape[-2] or 1
    lines = tf.reshape(tf.cast(images, tf.float32), [-1, width * channels])

    def per_channel(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.reshape(tf.reduce_sum(values, 0), [width, channels]), 0)

    def per_pixel(values: tf.Tensor) -> tf.Tensor:
        return tf.tile(values, [width])

    own_count = tf.cast(tf.size(images, tf.int64) // channels, tf.float32)
    own_mean = per_channel(lines) / own_count
    own_variance = per_channel(tf.math.squared_difference(lines, per_pixel(own_mean))) / own_count
    counts = tf.fill([channels], own_count)
    count, (mean, variance) = pooled(counts, (own_mean, own_variance), summed)
    inverse = tf.math.rsqrt(variance + epsilon)

    @tf.custom_gradient
    def normalised(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, object]:
        factor = scale * inverse
        factors = per_pixel(factor)

        def gradients(upstream: tf.Tensor) -> Tensors:
            of_offset = per_channel(upstream)
            of_scale = (per_channel(upstream * x) - mean * of_offset) * inverse
            totals = summed(tf.cast(tf.stack([of_scale, of_offset]), tf.float64))
            # What reaches an input through the moments is an affine function of that input.
            by_variance, by_mean = tf.unstack(tf.cast(totals, tf.float32) * (factor / count))
            slope = by_variance * inverse
            indirect = x * per_pixel(slope) + per_pixel(by_mean - mean * slope)
            return [upstream * factors - indirect, of_scale, of_offset]

        return x * factors + per_pixel(offset - mean * factor), gradients

    outputs = tf.reshape(normalised(lines, scale, offset), tf.shape(images))
    return tf.cast(tf.ensure_shape(outputs, images.shape), images.dtype), (mean, variance)

"""Train a small ResNet on handwritten digits: `python -m examples.resnet`."""

import itertools

import numpy as np

import jaxnet_init as jx
from examples.digits import digits
from examples.training import cross_entropy, fit

RELU = jx.Activation("relu")


def conv_norm(inputs, outputs, size, stride=1, scale_init=None):
    conv = jx.Conv(inputs, outputs, (size, size), strides=stride, use_bias=False)
    return conv, jx.BatchNorm(outputs, momentum=0.9, scale_init=scale_init)


def bottleneck(inputs, width, stride):
    body = jx.Sequential(
        *conv_norm(inputs, width, 1),
        RELU,
        *conv_norm(width, width, 3, stride),
        RELU,
        *conv_norm(width, 4 * width, 1, scale_init=jx.initializers.zeros),
    )
    if (inputs, stride) == (4 * width, 1):
        return jx.Residual(body)
    return jx.Residual(body, jx.Sequential(*conv_norm(inputs, 4 * width, 1, stride)))


def resnet(depths=(3, 4, 6, 3), width=64, channels=3, classes=1000, small_images=False):
    """ResNet-50, by default."""
    layers = [*conv_norm(channels, width, 7, 2), RELU, jx.MaxPool((3, 3), strides=2, padding=1)]
    if small_images:
        layers = [*conv_norm(channels, width, 3), RELU]
    channels = width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if stage and not index else 1
            layers += [bottleneck(channels, width << stage, stride), RELU]
            channels = 4 * width << stage
    return jx.Sequential(*layers, jx.GlobalAvgPool(), jx.Dense(channels, classes, name="head"))


def main():
    x_train, y_train, x_test, y_test = map(np.asarray, digits())
    x_train, x_test = x_train.reshape(-1, 8, 8, 1), x_test.reshape(-1, 8, 8, 1)
    net = resnet((1, 1), width=16, channels=1, classes=10, small_images=True)
    net = jx.WithInit(net, jx.presets.he())
    random = np.random.default_rng(0)
    rows = (random.integers(len(x_train), size=32) for _ in itertools.count())
    batches = ((x_train[each], y_train[each]) for each in rows)
    params, state = fit(net, cross_entropy, batches, steps=300, learning_rate=1e-2)
    logits, _ = jx.apply_with_state(net, params, state, x_test)
    print(f"held-out accuracy: {(logits.argmax(-1) == y_test).mean():.1%}")


if __name__ == "__main__":
    main()

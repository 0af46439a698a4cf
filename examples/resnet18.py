"""Load timm's ResNet-18, freeze it and train a head on digits: `python -m examples.resnet18`."""

import itertools

import jax
import numpy as np
from huggingface_hub import hf_hub_download

import jaxnet_init as jx
from examples.digits import digits
from examples.training import cross_entropy, fit

RELU = jx.Activation("relu")


def conv_norm(names, inputs, outputs, size, stride=1):
    options = {"strides": stride, "padding": size // 2, "use_bias": False, "name": names[0]}
    return jx.Conv(inputs, outputs, (size, size), **options), jx.BatchNorm(outputs, name=names[1])


def block(name, inputs, width):
    stride = width // inputs
    body = jx.Sequential(
        *conv_norm(("conv1", "bn1"), inputs, width, 3, stride),
        RELU,
        *conv_norm(("conv2", "bn2"), width, width, 3),
    )
    shortcut = jx.Sequential(*conv_norm(("0", "1"), inputs, width, 1, stride))
    return jx.Residual(body, shortcut if stride > 1 else None, name=name), RELU


def resnet18(*head):
    """The pretrained network, named as in its file, up to the pooled features and then `head`."""
    widths = itertools.pairwise((64, 64, 128, 256, 512))
    net = jx.Sequential(
        *conv_norm(("conv1", "bn1"), 3, 64, 7, 2),
        RELU,
        jx.MaxPool((3, 3), strides=2, padding=1),
        *(
            jx.Sequential(*block("0", inputs, width), *block("1", width, width), name=f"layer{n}")
            for n, (inputs, width) in enumerate(widths, start=1)
        ),
        jx.GlobalAvgPool(),
        *head,
    )
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    rename = {"*/body": "*", "*/shortcut": "*.downsample"}
    return jx.Pretrained(net, weights, layout="torch", rename=rename)


def as_photos(rows):
    return np.asarray(jax.image.resize(rows.reshape(-1, 8, 8, 1), (len(rows), 72, 72, 3), "linear"))


def main():
    x_train, y_train, x_test, y_test = map(np.asarray, digits())
    x_train, x_test = as_photos(x_train), as_photos(x_test)
    net = jx.Sequential(jx.Frozen(resnet18()), jx.BatchNorm(512, momentum=0.9), jx.Dense(512, 10))
    random = np.random.default_rng(0)
    rows = (random.integers(len(x_train), size=32) for _ in itertools.count())
    batches = ((x_train[each], y_train[each]) for each in rows)
    params, state = fit(net, cross_entropy, batches, steps=100, learning_rate=1e-2)
    logits, _ = jx.apply_with_state(net, params, state, x_test)
    print(f"held-out accuracy: {(logits.argmax(-1) == y_test).mean():.1%}")


if __name__ == "__main__":
    main()

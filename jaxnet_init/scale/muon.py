"""Which parameters Muon should treat as matrices, and along which axes."""

lazy import optax

from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec
from jaxnet_init.derived.kernels import Matrix
from jaxnet_init.scale.anatomy import Anatomy
from jaxnet_init.training.holders import like_params, table_in


def muon_axes(spec: Spec, params: PyTree = None) -> PyTree:
    """Return the `muon_weight_dimension_numbers` of `optax.contrib.muon`, by true axes.

    A hidden kernel is a matrix from its inputs and its window to its outputs, whatever its shape.
    Each slice of a stack and each expert is a matrix of its own. All else is None, which leaves it
    to Adam: embeddings, the layer that reads the input, the head, biases and scales.

    Args:
        spec: any spec.
        params: the parameters, if they are in a model's own form. The result then has that form.
            Optax would call a tree that is callable, as an Equinox model is, so for such a form
            the result is a function that returns the tree.

    >>> net = jx.Sequential(jx.Embedding(9, 8), jx.MultiHeadAttention(8, 2), jx.Dense(8, 9))
    >>> axes = jx.muon_axes(net)
    >>> tuple(axes["multi_head_attention_0"]["query"]["kernel"]), axes["dense_0"]["kernel"]
    (((0,), (1, 2)), None)
    """
    outline = Outline.of(spec)
    with located("muon_axes"):
        matrices = hidden_matrices(Anatomy(outline.root))
    axes = {p: optax.contrib.MuonDimensionNumbers(m.inputs, m.outputs) for p, m in matrices.items()}
    if params is None:
        return outline.nest({path: axes.get(path) for path in outline.params})
    paths = {id(param): path for path, param in outline.params.items()}
    table = table_in(outline, params, "muon_axes")
    tree = like_params(params, lambda at: axes.get(paths.get(id(table.get(at)), "/")))
    return (lambda _: tree) if callable(tree) else tree


def hidden_matrices(anatomy: Anatomy) -> dict[str, Matrix]:
    """By path, the kernels for Muon."""
    matrices, outer = {}, anatomy.outer_kernels
    for path, param in anatomy.table.items():
        # A factor that a wrapper added goes with its kernel.
        kernel = path.removesuffix(f"_{param._service.name}") if param._service else path
        if param.role != "weight" or not param.is_stored or kernel in outer:
            continue
        if param.usage.has_axes and param._has_both_sides():
            matrices[path] = Matrix.of(param)
        elif getattr(param, "like", None) is not None:
            raise ValueError(
                f"the model does not show which axes of {path!r} are inputs and outputs; "
                "write its MuonDimensionNumbers yourself"
            )
    return matrices

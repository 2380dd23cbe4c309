import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from lit_pso import ntk
from lit_pso.core.errors import UserError
from lit_pso.nets import BlockDiagonalSurface, DenseSurface
from lit_pso.ntk import jacobian

N = 11


class Wired(nn.Module):
    """Two square layers and a head, wired by a function."""

    def __init__(self, wiring, **extra):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.extra = nn.ModuleDict(extra)
        self.wiring = wiring

    def forward(self, x):
        return self.head(self.wiring(self, x).tanh()).squeeze()


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def mlp(*middle, outputs=1):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, outputs))


def conv(outputs=1):
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 3, 2, padding=1),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(27, outputs),
    )


def frozen(net, *names):
    for name in names:
        net.get_parameter(name).requires_grad_(False)
    return net


def tied():
    net = Wired(lambda m, x: m.b(m.a(x).tanh()))
    net.b.weight = net.a.weight
    return net


def hooked():
    net = mlp()
    net[0].register_forward_hook(lambda layer, args, output: output.sin())
    return net


def sorted_inside(m, x):
    order = x[:, 0].argsort()
    return m.a(x[order])[order.argsort()]


# Each net, and how many of its layers must take the fast route.
NETS = {
    "dense": (lambda: DenseSurface(4, width=8), 4),
    "block-diagonal": (lambda: BlockDiagonalSurface(4, blocks=3, block_size=5), 5),
    "convolutional": (conv, 3),
    "residual": (lambda: Wired(lambda m, x: x + m.b(x + m.a(x).relu())), 3),
    "layer norm": (lambda: mlp(nn.LayerNorm(6)), 3),
    "batch norm, dropout": (lambda: mlp(nn.BatchNorm1d(6), nn.Dropout()), 3),
    "weight norm": (lambda: mlp(parametrizations.weight_norm(nn.Linear(6, 6))), 3),
    "spectral norm": (lambda: mlp(parametrizations.spectral_norm(nn.Linear(6, 6))), 3),
    "called twice": (lambda: Wired(lambda m, x: m.a(m.b(m.a(x).tanh()))), 2),
    "listed twice": (lambda: mlp(*[nn.Linear(6, 6), nn.Tanh()] * 2), 2),
    "tied": (tied, 1),
    "weight read directly": (lambda: Wired(lambda m, x: m.a(x).tanh() @ m.a.weight), 1),
    "result dropped": (lambda: Wired(lambda m, x: (m.a(x), x @ m.a.weight + m.a.bias)[1]), 1),
    "frozen layer": (lambda: frozen(mlp(), "0.weight", "0.bias"), 1),
    "frozen parts": (lambda: frozen(mlp(), "0.weight", "2.bias"), 2),
    "frozen convolution": (lambda: frozen(conv(), "1.weight"), 3),
    "no bias": (lambda: mlp(nn.Linear(6, 6, bias=False)), 3),
    "in place": (lambda: nn.Sequential(nn.ELU(inplace=True), mlp(nn.ReLU(inplace=True))), 2),
    "own forward": (lambda: mlp(Doubled(6, 6)), 2),
    "own hook": (hooked, 2),
    "keyword call": (lambda: Wired(lambda m, x: m.a(input=x)), 2),
    "tokens": (lambda: Wired(lambda m, x: m.a(torch.stack([x, x.sin()], 1)).sum(1)), 2),
    "table of N rows": (lambda: Wired(lambda m, x: x * m.a(x.new_ones(N, 4)).sum(0)), 1),
    "rows reordered": (lambda: Wired(sorted_inside), 1),
    "checkpointed": (lambda: Wired(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False)), 3),
    "branching": (
        lambda: Wired(lambda m, x: torch.cat([(m.a if r[0] > 0 else m.b)(r[None]) for r in x])),
        1,
    ),
    "recurrent": (
        lambda: Wired(lambda m, x: m.extra.rnn(x.T[..., None])[0][-1], rnn=nn.LSTM(1, 4)),
        1,
    ),
    "attention": (
        lambda: Wired(
            lambda m, x: m.extra.block(torch.stack([x, x.sin()], 1)).mean(1),
            block=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        ),
        5,
    ),
    "odd convolutions": (
        lambda: nn.Sequential(
            nn.Linear(4, 60),
            nn.Unflatten(1, (2, 5, 6)),
            nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(1, 2), padding_mode="circular"),
            nn.GroupNorm(2, 4),
            nn.Conv2d(4, 6, 3, (2, 1), 1, groups=2),
            nn.Conv2d(
                6, 24, 3, 2, padding="valid"
            ),  # At two positions, so pairs of them are summed.
            nn.Flatten(2),
            nn.Conv1d(24, 2, 3, padding=3, padding_mode="replicate"),
            nn.RMSNorm(6),
            nn.Flatten(),
            nn.Linear(12, 1),
        ),
        8,
    ),
}


def points(count=N):
    return torch.randn(count, 4, dtype=torch.float64)


def autograd_rows(net, x, output=0, whole_batch=False):
    net = copy.deepcopy(net).eval()
    parameters = [p for p in net.parameters() if p.requires_grad]
    rows = []
    for i in range(len(x)):
        value = net(x.clone())[i] if whole_batch else net(x[i : i + 1].clone())
        grads = torch.autograd.grad(value.flatten()[output], parameters, materialize_grads=True)
        rows.append(torch.cat([grad.flatten() for grad in grads]))
    return torch.stack(rows)


def assert_exact(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("name", NETS)
def test_kernel_equals_per_sample_autograd_whatever_the_chunk_size(name):
    net, x, x2 = NETS[name][0]().double(), points(), points(3)
    net(points())  # Moves running statistics off their start.
    rows, rows2 = autograd_rows(net, x), autograd_rows(net, x2)
    for chunk_size in (None, 1, 2, 5, 100):
        assert_exact(ntk.gram(net, x, chunk_size=chunk_size), rows @ rows.T)
        assert_exact(ntk.gram(net, x, x2, chunk_size=chunk_size), rows @ rows2.T)


@pytest.mark.parametrize("name", NETS)
def test_each_layer_that_can_takes_the_fast_route(name):
    build, fast = NETS[name]
    with jacobian.jacobians(build(), points().float()) as (found,):
        assert len(found.layers) == fast


@pytest.mark.parametrize("name", NETS)
def test_the_net_and_the_random_state_are_left_as_found(name):
    net, x = NETS[name][0]().double(), points()
    next(net.children()).eval()
    parameters, modes = list(net.parameters()), [m.training for m in net.modules()]
    before = copy.deepcopy((net.state_dict(), x, torch.get_rng_state()))
    ntk.gram(net, x)
    torch.testing.assert_close((net.state_dict(), x, torch.get_rng_state()), before, atol=0, rtol=0)
    assert all(a is b and a.grad is None for a, b in zip(parameters, net.parameters(), strict=True))
    assert modes == [m.training for m in net.modules()]


@pytest.mark.parametrize("head", [1.0, 0.0])
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_batch_statistics_give_the_kernel_of_the_whole_batch(chunk_size, head):
    net, x = mlp(nn.BatchNorm1d(6, track_running_stats=False)).double(), points()
    net[-1].weight.data *= head
    rows = autograd_rows(net, x, whole_batch=True)
    assert_exact(ntk.gram(net, x, chunk_size=chunk_size), rows @ rows.T)


@pytest.mark.parametrize("build", [mlp, conv])
def test_one_output_or_the_trace(build):
    net, x = nn.Sequential(build(outputs=3), nn.Softmax(1)).double(), points()
    kernels = [rows @ rows.T for rows in (autograd_rows(net, x, output) for output in range(3))]
    assert_exact(ntk.gram(net, x, output=1), kernels[1])
    assert_exact(ntk.gram(net, x, output=-1), kernels[2])
    assert_exact(ntk.gram(net, x, output="trace", chunk_size=4), sum(kernels))


def test_integer_inputs():
    net = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), mlp()).double()
    x = torch.randint(5, (N, 2))
    rows = autograd_rows(net, x)
    assert_exact(ntk.gram(net, x), rows @ rows.T)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off_and_autocast_is_on(context):
    net, x = conv(), points().float()
    expected = ntk.gram(net, x)
    with context(), torch.autocast("cpu"):
        assert torch.equal(ntk.gram(net, x + 0), expected)


def test_half_precision_is_summed_in_float32():
    net, x = mlp(nn.LayerNorm(6)), points().float()
    expected = ntk.gram(net, x)
    torch.testing.assert_close(ntk.gram(net.bfloat16(), x.bfloat16()), expected, atol=0.2, rtol=0)


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.parametrize("name", ["dense", "block-diagonal", "odd convolutions", "attention"])
def test_eigenpairs_and_eigenfunctions_match_the_svd_of_the_jacobian(name, matrix_free):
    net, x, queries = NETS[name][0]().double(), points(60), points(7)
    left, singular, right = torch.linalg.svd(autograd_rows(net, x), full_matrices=False)
    pairs = ntk.eigenpairs(net, x, k=5, matrix_free=matrix_free, chunk_size=16)
    signs = (pairs.vectors * left[:, :5]).sum(0).sign()
    torch.testing.assert_close(pairs.values, singular[:5] ** 2)
    torch.testing.assert_close(pairs.vectors * signs, left[:, :5])
    expected = 60**0.5 * autograd_rows(net, queries) @ right[:5].T / singular[:5]
    torch.testing.assert_close(ntk.eigenfunctions(net, x, pairs, queries) * signs, expected)


def test_gradients_too_large_to_keep_are_computed_again(monkeypatch):
    net, x = tied().double(), points()
    for budget in ("_CHUNK_BYTES", "_KEPT_BYTES", "_PASS_BYTES", "_QUICK_BYTES"):
        monkeypatch.setattr(jacobian, budget, 300)
    rows = autograd_rows(net, x)
    assert_exact(ntk.gram(net, x), rows @ rows.T)
    values = ntk.eigenpairs(net, x, k=3, matrix_free=True).values
    assert_exact(values, torch.linalg.svdvals(rows)[:3] ** 2)


@pytest.mark.parametrize("name", ["block-diagonal", "convolutional"])
def test_no_tensor_is_made_on_the_default_device(name):
    net, x = NETS[name][0](), points().float()
    expected = ntk.eigenfunctions(net, x, ntk.eigenpairs(net, x, k=2, matrix_free=True), x)
    with torch.device("meta"):
        found = ntk.eigenfunctions(net, x, ntk.eigenpairs(net, x, k=2, matrix_free=True), x)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ntk.gram(mlp(outputs=3), x), "3 outputs.*'trace'"),
        (lambda x: ntk.gram(mlp(outputs=3), x, output=3), "0 to 2"),
        (lambda x: ntk.gram(mlp(), x, output="sum"), "index or 'trace'"),
        (lambda x: ntk.gram(mlp().requires_grad_(False), x), "no trainable parameter"),
        (lambda x: ntk.gram(nn.GRU(4, 1), x), "returns a tuple"),
        (lambda x: ntk.gram(nn.Sequential(mlp(outputs=2), nn.Flatten(0)), x), "one row for each"),
        (lambda x: ntk.gram(mlp(), x[:0]), "one or more rows"),
        (lambda x: ntk.gram(mlp(), x.numpy()), "Pass a tensor"),
        (lambda x: ntk.gram(mlp(), x, chunk_size=0), "chunk_size"),
        (lambda x: ntk.eigenpairs(mlp(), x, k=0), "k is 0"),
        (lambda x: ntk.eigenpairs(mlp(), x * torch.nan), "NaN"),
        (lambda x: ntk.eigenfunctions(mlp(), x, ntk.eigenpairs(mlp(), x[:5]), x), "for 5 points"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call(points().float())

"""The kernel of PINNs, ResNets and sequence models, whole, by parts and sketched."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lit_pso import ntk
from lit_pso.ntk.jacobian import jacobians
from tests.ntk.networks import CASES, Pinn, ResNet, Transformer, text

N = 10


def per_sample(net, x):
    """Each parameter's (N, C, size) gradients, from one point at a time."""
    rows = []
    for i in range(N):
        if isinstance(x, dict):
            values = net(**{name: t[i : i + 1] for name, t in x.items()})["logits"]
        else:
            values = net(*(t[i : i + 1].clone() for t in x))
        options = {"retain_graph": True, "materialize_grads": True}
        rows += [
            torch.autograd.grad(v, list(net.parameters()), **options) for v in values.flatten()
        ]
    pairs = zip(net.named_parameters(), zip(*rows, strict=True), strict=True)
    return {name: torch.stack(each).view(N, -1, p.numel()) for (name, p), each in pairs}


@pytest.mark.parametrize("case", CASES)
def test_every_form_of_the_kernel_equals_per_sample_autograd(case):
    net, x = CASES[case](N)
    parts = per_sample(net.double().eval(), x)
    rows = torch.cat(list(parts.values()), 2)
    whole, exact = torch.einsum("ncp,mdp->ncmd", rows, rows), {"atol": 1e-9, "rtol": 0}
    assert_close(ntk.gram(net, x, output="all"), whole, **exact)
    assert_close(ntk.gram(net, x, output=0, chunk_size=4), whole[:, 0, :, 0], **exact)
    by_layer = ntk.gram_by_layer(net, x, output="trace")
    assert_close(sum(by_layer.values()), torch.einsum("ncmc->nm", whole), **exact)
    for layer, found in by_layer.items():
        own = torch.cat([g for name, g in parts.items() if name.rpartition(".")[0] == layer], 2)
        assert_close(found, own.flatten(1) @ own.flatten(1).T, **exact)
    values = ntk.eigenpairs(net, x, k=2, output=0, matrix_free=True).values
    assert_close(values, torch.linalg.svdvals(rows[:, 0])[:2] ** 2)


@pytest.mark.parametrize("length", [1, 2, 9])
def test_two_batches_may_have_sequences_of_other_lengths(length):
    net, x, other = Transformer().double().eval(), text(N), text(N, 9)
    other = {name: rows[:, :length] for name, rows in other.items()}
    left, right = (torch.cat(list(per_sample(net, each).values()), 2)[:, 0] for each in (x, other))
    assert_close(ntk.gram(net, x, other, output=0), left @ right.T, atol=1e-9, rtol=0)


def test_a_resnet_is_quick_throughout_and_a_pinn_falls_back():
    with jacobians(ResNet(), torch.randn(N, 3, 4, 4), output=0) as (found,):
        assert not found.slow_layers
    with jacobians(Pinn(), torch.randn(N, 2)) as (found,):
        assert found.slow_layers == ["u.0", "u.2", "u.4"]


class Placed(nn.Module):
    """Words, and positions that are looked up once for the batch, in one of several ways."""

    def __init__(self, look_up):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(7, 4), nn.Embedding(N, 4), nn.Linear(4, 1)
        self.look_up = look_up

    def forward(self, ids):
        places = self.look_up(self.places, torch.arange(ids.shape[1]))
        return self.head((self.words(ids) + places).tanh().mean(1))


@pytest.mark.parametrize("length", [1, 3, N])
@pytest.mark.parametrize(
    ("look_up", "quick"),
    [
        (lambda places, at: places(at), True),
        (lambda places, at: places(input=at[None]), True),
        (lambda places, at: places(at[None])[0], False),
        (lambda places, at: places(at[None]).sum(0), False),
        (lambda places, at: places(at).view(1, len(at), 4), False),
    ],
)
def test_shared_positions_are_quick_where_each_point_may_have_its_own(look_up, quick, length):
    net, x = Placed(look_up).double(), (torch.randint(7, (N, length)),)
    rows = torch.cat(list(per_sample(net, x).values()), 2)[:, 0]
    with jacobians(net, x) as (found,):
        assert found.slow_layers == ([] if quick else ["places"])
        assert_close(found.gram(), rows @ rows.T, atol=1e-9, rtol=0)


@pytest.mark.parametrize("case", ["ResNet", "transformer"])
def test_a_sketch_nears_the_kernel_as_it_grows(case):
    net, x = CASES[case](N)
    exact = ntk.gram(net.double().eval(), x, output=0)
    errors = [
        (ntk.gram(net, x, output=0, sketch=k) - exact).norm() / exact.norm() for k in (4, 999)
    ]
    assert 1e-3 < errors[0] < 0.5
    assert errors[1] < 1e-12


def test_a_mix_is_the_kernel_of_the_outputs_under_fixed_signs():
    net, x = Transformer().double().eval(), text(N)
    whole, signs = (
        ntk.gram(net, x, output="all"),
        torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 7),
    )
    every = torch.einsum("sc,ncmd,sd->snm", signs.double(), whole, signs.double())
    assert (every - ntk.gram(net, x, output="mix")).flatten(1).norm(dim=1).min() < 1e-9


def test_a_dict_goes_whole_to_a_network_that_takes_one():
    class Keyed(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    x = torch.randn(N, 2)
    assert_close(ntk.gram(Keyed(2, 1), {"x": x}), x @ x.T + 1)


def test_batch_norms_that_have_seen_no_data_are_warned_of(caplog):
    net, x = ResNet(), torch.randn(N, 3, 4, 4)
    ntk.gram(net, x, output=0)
    assert "have seen no data" in caplog.text
    caplog.clear()
    net(x)
    ntk.gram(net, x, output=0)
    assert not caplog.text


def test_the_nearest_rows_are_those_of_the_highest_correlation():
    net, x = (
        nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double(),
        torch.randn(300, 2).double(),
    )
    gram = ntk.gram(net, x)
    expected = (gram / gram.diag().outer(gram.diag()).sqrt())[-3:].topk(4)
    assert_close(ntk.nearest(net, x[-3:], x, k=4), tuple(expected))


def test_a_terms_trace_is_the_mean_diagonal_of_its_kernel():
    net, inside, edge = Pinn().double(), torch.randn(N, 2).double(), torch.randn(4, 2).double()
    traces = ntk.term_traces(
        {"inside": net(inside.clone()), "edge": net.u(edge) - 1}, net.parameters()
    )
    assert_close(traces["inside"], ntk.gram(net, inside).diag().mean())
    assert_close(traces["edge"], ntk.gram(net.u, edge).diag().mean())

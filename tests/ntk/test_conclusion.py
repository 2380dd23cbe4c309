"""What the callback says at the end, and which kernel it says it of."""

import copy

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from lit_pso import ntk
from lit_pso.callbacks import KernelAlignment
from lit_pso.callbacks.kernel_alignment.conclusion import conclusion, suspects_of
from lit_pso.callbacks.kernel_alignment.figures import draw_snapshot
from lit_pso.ntk.snapshot import take_snapshot
from tests.ntk.test_no_arguments import User, fit, saved

pytestmark = pytest.mark.filterwarnings("ignore:No logger takes figures")


def said(before, after, x, y):
    first = take_snapshot(ntk.KernelProbe(before, x, y), k=2)
    return " ".join(
        conclusion(first, take_snapshot(ntk.KernelProbe(after, x, y), k=2, first=first))
    )


def linear(*weights):
    net = nn.Linear(len(weights), 1, bias=False)
    net.load_state_dict({"weight": torch.tensor([weights])})
    return net


@pytest.mark.parametrize(
    ("column", "learnt", "phrases"),
    [
        (0, 0.9, ["barely moved", "suited the target", "10% of its first size", "Little is left"]),
        (0, 0.5, ["0% of it lies", "train longer"]),
        (2, 0.1, ["did not turn", "does not suit", "100% of it lies", "too fine"]),
    ],
)
def test_it_tells_a_fast_residual_from_a_slow_one(column, learnt, phrases):
    x = torch.linalg.qr(functional.pad(torch.randn(40, 3), (1, 0), value=1)).Q[:, 1:]
    x, after = x * torch.tensor([9.0, 3.0, 1.0]), (learnt * torch.eye(3)[column]).tolist()
    text = said(linear(0.0, 0.0, 0.0), linear(*after), x, x[:, column])
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_it_tells_a_kernel_that_turned_from_one_that_died():
    def stretching(*scales):
        first = nn.Linear(3, 3, bias=False).requires_grad_(False)
        first.weight.copy_(torch.tensor(scales).diag())
        return nn.Sequential(first, nn.Linear(3, 1))

    x, start = torch.randn(100, 3), stretching(9.0, 5.0, 0.1)
    text = said(start, stretching(0.1, 5.0, 9.0), x, x[:, 2])
    assert text.startswith("The kernel moved")
    assert "turned towards" in text
    assert "One layer carries it: 1 (100%)" in text
    unlearnt = x[:, 2] + 2 * x[:, 0].roll(1)
    assert "may still help" in said(start, stretching(0.01, 0.01, 0.1), x, unlearnt)
    assert "turned away" in said(start, stretching(0.1, 5.0, 9.0), x, x[:, 0])
    assert "has died" in said(start, stretching(0.0, 0.0, 0.0), x, x[:, 0])
    dead = take_snapshot(ntk.KernelProbe(stretching(0.0, 0.0, 0.0), x, x[:, 0]), k=2)
    assert suspects_of(dead, x[:, 0]) is None


def test_it_blames_saturated_units_and_not_noise():
    x, net = torch.randn(200, 2), nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))

    def said_at(inputs):
        probe = ntk.KernelProbe(net, inputs, net(inputs).detach() + (9 * x[:, :1]).sin())
        first = take_snapshot(probe, k=16)
        return conclusion(first, take_snapshot(probe, k=16, first=first))[-1]

    assert "Standardise the inputs" in said_at(x + 1000)
    assert "noise, or detail too fine" in said_at(x)


@pytest.mark.parametrize(("push", "phrase"), [(0, "are in balance"), (1, "not yet in balance")])
def test_a_sampled_force_is_judged_against_its_noise(push, phrase):
    x, noise = torch.randn(400, 16), torch.randn(400)
    probe = ntk.KernelProbe(nn.Linear(16, 1), x, force=lambda _: noise + push * x[:, 0])
    last = take_snapshot(probe, k=16, first=(first := take_snapshot(probe, k=16)))
    assert phrase in conclusion(first, last, sampled=True)[-1]


def test_it_names_the_users_own_suspect_row_in_the_terminal_and_tensorboard(tmp_path, capsys):
    y = torch.arange(60) % 2
    x = 0.1 * torch.randn(60, 1, 2, 2) + y.view(-1, 1, 1, 1)
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    callback = KernelAlignment(x, y, points=40, k=2)
    wrong = callback._rows[-1]
    callback.targets[-1] = 1 - y[wrong]
    logger = TensorBoardLogger(tmp_path)
    module = User(lambda m, b: functional.cross_entropy(m.net(b[0]), b[1]), net=net)
    fit(module, [(x, y)], callback, logger=logger, log_every_n_steps=1)
    expected = f"targets: row {wrong} labelled {1 - y[wrong]}, looks like {y[wrong]}."
    events = EventAccumulator(logger.log_dir).Reload()
    (text,) = events.Tensors("kernel/conclusion/text_summary")
    for place in (capsys.readouterr().out, text.tensor_proto.string_val[0].decode()):
        assert expected in " ".join(place.split())
    assert "kernel/suspects" in events.Tags()["images"]


def test_image_panels_name_their_ends_and_labels():
    x, y = torch.randn(12, 1, 2, 2), torch.arange(12)
    probe = ntk.KernelProbe(nn.Sequential(nn.Flatten(), nn.Linear(4, 12)), x, y)
    snapshot = take_snapshot(probe, k=1)
    (axes,) = draw_snapshot(snapshot, probe, snapshot)["eigenfunctions"].axes
    ranked = snapshot.eigenfunctions[:, 0].argsort().tolist()
    assert [t.get_text() for t in axes.texts[:10]] == [str(i) for i in ranked[:5] + ranked[-5:]]
    assert (axes.get_title("left"), axes.get_title("right")) == ("lowest values", "highest values")


@pytest.mark.parametrize("given", [False, True], ids=["own batches", "given points"])
def test_under_adam_it_watches_adams_kernel_from_the_first_weights_on(given, tmp_path, capsys):
    class Adam(User):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    x, y = torch.randn(8, 3) * torch.tensor([1.0, 1.5, 2.0]), torch.randn(8, 1)
    module = Adam(lambda m, b: functional.mse_loss(m.net(b[0]), b[1]), net=linear(1.0, 1.0, 1.0))
    start = copy.deepcopy(module)
    fit(module, [(x, y)] * 3, KernelAlignment(*[x, y] * given, points=8, k=3, save=tmp_path))
    start.step(start, (x, y)).backward()
    assert "Adam's" in capsys.readouterr().out
    for step, net, optimizer in [
        (0, start.net, start.configure_optimizers()),
        (3, module.cpu().net, module.trainer.optimizers[0]),
    ]:
        expected = ntk.eigenpairs(net, x, k=3, optimizer=optimizer).values
        assert_close(saved(tmp_path, step)["eigenvalues"], expected, rtol=1e-3, atol=0)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def forward(self, input_ids, attention_mask):
        return self.head(self.words(input_ids).cumsum(1))


def test_a_causal_language_model_has_its_next_tokens_as_the_target(tmp_path):
    def step(module, batch):
        labels = batch["input_ids"].where(batch["attention_mask"] > 0, -100)[:, 1:]
        return functional.cross_entropy(module.net(**batch)[:, :-1].flatten(0, 1), labels.flatten())

    ids = [torch.randint(1, 7, (6, length)) for length in (3, 5)]
    ids[1][0, 3:] = 0
    batches = [{"input_ids": each, "attention_mask": each.sign()} for each in ids]
    fit(User(step, net=Causal()), batches, KernelAlignment(output="mix", save=tmp_path))
    found = saved(tmp_path, 0)
    following = found["inputs"][:, 1:]
    shared = ((following[:, None] == following) & (following > 0)).sum(2)
    assert_close(found["target"] @ found["target"].T, shared.float())
    assert {"alignment", "energy_target", "energy_residual"} <= set(found)


def test_the_networks_own_parameters_are_named_as_such(capsys):
    class Own(User):
        def forward(self, x):
            return x @ self.weight

    module = Own(lambda m, b: m(b).square().mean())
    module.weight = nn.Parameter(torch.ones(2))
    fit(module, [torch.randn(4, 2)], KernelAlignment())
    assert "such as the module's own parameters." in capsys.readouterr().out

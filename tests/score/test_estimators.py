import math

import pytest
import torch
from scipy.special import eval_jacobi
from torch.func import grad, hessian, jacrev, vmap

from lit_pso import UserError
from lit_pso.score import IMQ, RBF, SSGE, NuMethod, Stein, Tikhonov, score_matching_loss
from lit_pso.score.geometry import shuffled, whitening

FIXED = {
    "ssge": lambda **k: SSGE(1.0, 10, **k),
    "ssge on centres": lambda **k: SSGE(1.0, 0.95, IMQ(), max_centres=20, **k),
    "ssge curl-free": lambda **k: SSGE(1.0, 10, RBF(curl_free=True), max_centres=60, **k),
    "stein": lambda **k: Stein(1.0, 0.5, **k),
    "tikhonov": lambda **k: Tikhonov(1.0, 0.01, **k),
    "tikhonov diagonal": lambda **k: Tikhonov(1.0, 0.01, RBF(), **k),
    "nu": lambda **k: NuMethod(1.0, 10, **k),
    "nu diagonal": lambda **k: NuMethod(1.0, 10, IMQ(), **k),
}
CURL_FREE = ["ssge curl-free", "tikhonov", "nu"]
FAMILY = [SSGE, Stein, Tikhonov, NuMethod]
PROFILES = {RBF: lambda t: (-t / 2).exp(), IMQ: lambda t: (1 + t) ** -0.5}

each_fixed = pytest.mark.parametrize("make", FIXED.values(), ids=FIXED)
close = torch.testing.assert_close


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def banana(count):
    a, b = normal(2, count)
    return torch.stack([a, (a**2 + b) / 2], -1)


def banana_score(x):
    a, b = x.unbind(-1)
    return torch.stack([a * (4 * b - 2 * a**2) - a, 2 * a**2 - 4 * b], -1)


def kernel_function(kernel, samples):
    """k(x, y) at the median distance, and the same as a d x d matrix, written out plainly."""
    width = torch.pdist(samples).median()

    def k(x, y):
        return PROFILES[type(kernel)]((x - y).square().sum(-1) / width**2)

    def matrix(x, y):
        if kernel.curl_free:
            return -(width**2) * hessian(k)(x, y)
        return k(x, y) * torch.eye(len(x), dtype=x.dtype)

    return k, matrix


def dense_problem(kernel, samples, points):
    """K(points, samples) and zeta(points), flattened, by autograd."""
    matrix = kernel_function(kernel, samples)[1]

    def over_pairs(function):
        return vmap(vmap(function, (None, 0)), (0, None))(points, samples)

    zeta = torch.einsum("qmijj->qi", over_pairs(jacrev(matrix, 1))) / len(samples)
    return over_pairs(matrix).transpose(1, 2).reshape(points.numel(), -1), zeta.flatten()


@pytest.mark.parametrize("kernel", [RBF(), IMQ()])
@pytest.mark.parametrize("setting", [7, 0.99])
def test_ssge_is_the_eigenfunction_series_differentiated_by_autograd(kernel, setting):
    samples, queries = 3 * banana(50) + 5, 3 * banana(9) + 5
    k = kernel_function(kernel, samples)[0]
    values, vectors = (part.flip(-1) for part in torch.linalg.eigh(k(samples[:, None], samples)))
    count = 7 if setting == 7 else int((values.cumsum(0) < 0.99 * values.sum()).sum()) + 1

    def psi(x):
        return (math.sqrt(50) / values * (k(x, samples) @ vectors))[:count]

    expected = -vmap(psi)(queries) @ vmap(jacrev(psi))(samples).mean(0)
    close(SSGE(1.0, setting, kernel, whiten=False).fit(samples)(queries), expected)


def test_curl_free_ssge_inverts_the_top_of_the_dense_spectrum():
    kernel, samples, queries = IMQ(curl_free=True), banana(15), banana(4)
    gram, zeta = dense_problem(kernel, samples, samples)
    values, vectors = (part[..., -6:] for part in torch.linalg.eigh(gram))
    weights = 15 * vectors / values**2 @ vectors.T @ zeta
    expected = -dense_problem(kernel, samples, queries)[0] @ weights
    close(SSGE(1.0, 6, kernel, whiten=False).fit(samples)(queries).flatten(), expected)


def test_stein_answers_as_if_the_query_were_a_sample():
    samples, queries = banana(30), banana(3)
    k = kernel_function(RBF(), samples)[0]
    found = Stein(1.0, 0.1, whiten=False).fit(samples)(queries)
    for query, answer in zip(queries, found, strict=True):
        x = torch.cat([samples, query[None]])
        h = vmap(vmap(grad(k, 1), (None, 0)), (0, None))(x, x).sum(1)
        close(answer, -torch.linalg.solve(k(x[:, None], x) + 0.1 * torch.eye(31), h)[-1])


@pytest.mark.parametrize("kernel", [RBF(), RBF(curl_free=True), IMQ(curl_free=True)])
def test_tikhonov_and_the_nu_method_match_dense_algebra(kernel):
    samples, queries = banana(15), banana(4)
    gram, zeta = dense_problem(kernel, samples, samples)
    cross, zeta_at_queries = dense_problem(kernel, samples, queries)
    weights = torch.linalg.solve(gram + 15 * 0.01 * torch.eye(30).double(), zeta / 0.01)
    found = Tikhonov(1.0, 0.01, kernel, whiten=False).fit(samples)(queries).flatten()
    close(found, cross @ weights - zeta_at_queries / 0.01, atol=1e-3, rtol=0)

    # The nu-method's residual is a Jacobi polynomial of the operator, scaled to be 1 at zero.
    values, vectors = torch.linalg.eigh(gram / 15)
    left = eval_jacobi(6, 1.5, -0.5, 1 - 2 * values.numpy()) / eval_jacobi(6, 1.5, -0.5, 1)
    expected = -vectors * torch.from_numpy(1 - left) / values @ vectors.T @ zeta
    close(NuMethod(1.0, 6, kernel, whiten=False).fit(samples)(samples).flatten(), expected)


@each_fixed
def test_an_answer_depends_on_no_other_query(make):
    estimator, queries = make().fit(banana(40)), 3 * normal(1500, 2)
    close(estimator(queries)[[0, -1]], torch.cat([estimator(queries[[i]]) for i in (0, -1)]))


@pytest.mark.parametrize("name", FIXED)
def test_only_curl_free_estimates_are_gradients(name):
    estimator, x = FIXED[name]().fit(normal(40, 3) ** 3 @ normal(3, 3)), normal(1, 3)
    jacobian = jacrev(estimator)(x).squeeze()
    assert torch.allclose(jacobian, jacobian.T) == (name in CURL_FREE)
    if name in CURL_FREE:
        close(jacrev(estimator.unnormalized_log_prob)(x)[0], estimator(x))
    else:
        with pytest.raises(UserError, match="curl_free=True"):
            estimator.unnormalized_log_prob(x)


@each_fixed
def test_the_loss_that_tunes_is_the_one_that_autograd_gives(make):
    estimator, x = make().fit(normal(40, 3) ** 3), normal(7, 3)
    mean, basis = estimator.mean[0], estimator.basis[0]
    back = basis.inverse()
    expected = score_matching_loss(
        lambda u: estimator(u @ back + mean) @ back.T, (x - mean) @ basis
    )
    close(estimator._in_blocks(x, estimator._matching_loss).flatten(), expected)


@each_fixed
def test_the_columns_units_and_origin_do_not_matter(make):
    samples, queries, units = banana(40), banana(5), torch.tensor([1e-6, 1e4], dtype=torch.float64)
    moved = make().fit((samples + 1e4) * units)((queries + 1e4) * units)
    close(moved * units, make().fit(samples)(queries), atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [*FIXED.values(), SSGE, Stein], ids=[*FIXED, "SSGE", "Stein"])
def test_a_batch_of_sample_sets_equals_separate_fits(make):
    samples, queries = torch.stack([normal(60, 2), banana(60) ** 3])[None], normal(5, 2)
    expected = torch.stack([make().fit(rows)(queries) for rows in samples[0]])
    close(make().fit(samples)(queries), expected[None], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", FAMILY)
def test_tuning_beats_a_gaussian_fit_and_its_settings_can_be_fixed(kind):
    samples, queries = banana(300), banana(500)
    estimator = kind(width=None if kind is SSGE else 2.0).fit(samples)
    gaussian = -(queries - samples.mean(0)) @ samples.T.cov().inverse()
    fixed = kind(**estimator.settings).fit(samples)
    assert fixed.settings == estimator.settings
    for scores in (estimator(queries), fixed(queries)):
        assert (scores - banana_score(queries)).norm() < 0.85 * (
            gaussian - banana_score(queries)
        ).norm()


def test_samples_beyond_the_centres_still_count():
    samples, queries = banana(20_000), banana(500)
    few, many = (SSGE(2.0, 15, max_centres=100).fit(samples[:count]) for count in (100, None))
    errors = [(s(queries) - banana_score(queries)).square().mean() for s in (few, many)]
    assert many.centres.shape[-2:] == (100, 2)
    assert errors[1] < errors[0] / 10


def test_repeated_samples_do_not_fool_the_tuning():
    samples, queries = normal(100, 2).repeat(5, 1), normal(500, 2)
    assert len(shuffled(samples).unique_consecutive(dim=0)) == 100
    assert (SSGE().fit(samples)(queries) + queries).square().mean() < 0.2


@pytest.mark.parametrize("kind", FAMILY)
def test_degenerate_samples_give_a_finite_answer_or_a_clear_error(kind):
    x = normal(20, 2)
    for samples in (x[:2], x[:3].repeat(7, 1), x[:, [0, 0]], torch.cat([0 * x, x[:1]])):
        assert kind(width=None if kind is SSGE else 1.0).fit(samples)(x).isfinite().all()
    spoilt = x.index_fill(0, torch.tensor(3), math.nan)
    mistakes = {
        "at least two samples": x[:1],
        "Column 1 of the samples is constant": x * torch.tensor([1, 0]),
        r"samples hold NaN or infinity at index \[3, 0\]": spoilt,
        r"samples\[:, None\]": x[:, 0],
    }
    for message, samples in mistakes.items():
        with pytest.raises(UserError, match=message):
            kind().fit(samples)


def test_wrong_queries_and_settings_are_refused_by_name():
    fitted = SSGE(1.0, 3).fit(normal(4, 20, 2))
    mistakes = {
        "Call fit": lambda: SSGE()(normal(3, 2)),
        r"shape \(4, Q, 2\), not \(5, 3\)": lambda: fitted(normal(5, 3)),
        r"shape \(4, Q, 2\), not \(3, 5, 2\)": lambda: fitted(normal(3, 5, 2)),
        "queries hold NaN": lambda: fitted(normal(5, 2) / 0),
        "whole number": lambda: SSGE(eigenfunctions=1.5),
        "width is 0": lambda: NuMethod(width=0),
        "diagonal kernel": lambda: Stein(kernel=RBF(curl_free=True)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()


@pytest.mark.parametrize("kind", FAMILY)
def test_a_fit_keeps_to_its_device_and_the_random_state_and_can_be_saved(kind):
    samples, state = banana(30).float(), torch.get_rng_state()
    estimator, restored = kind(width=1.0), kind(width=1.0)
    with torch.device("meta"), torch.autocast("cpu"):
        scores = estimator.fit(samples)(samples)
    assert scores.dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state())
    restored.load_state_dict(estimator.state_dict())
    close(restored(samples.numpy()), scores)


def test_whitening_keeps_real_correlations_and_drops_chance_ones():
    mixed = normal(5000, 3) @ (torch.eye(3) + 0.5).double()
    white = (mixed - mixed.mean(0)) @ whitening(mixed - mixed.mean(0))
    close(white.T.cov(), torch.eye(3).double(), atol=0.02, rtol=0)
    wide = normal(30, 100)
    assert torch.linalg.cond(whitening(wide - wide.mean(0))) < 3


def test_slices_estimate_the_exact_loss():
    matrix, x = normal(4, 4), normal(1, 4).expand(20_000, 4)
    exact = (x[0] @ matrix).square().sum() / 2 + matrix.trace()
    close(score_matching_loss(lambda x: x @ matrix, x[:1])[0], exact)
    close(score_matching_loss(lambda x: x @ matrix, x, slices=2).mean(), exact, atol=0.1, rtol=0)

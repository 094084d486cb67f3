import mpmath as mp
import numpy as np
import pytest

from vidinterp.finterp.pricing import compute_log_call_price, compute_log_price

X = np.arange(1, 11) / 10


@mp.workdps(120)
def compute_exact_log_price(*terms):
    s, k, sigma, r, t = (mp.mpf(float(term)) for term in terms)
    d1 = (mp.log(s / k) + (r + sigma**2 / 2) * t) / (sigma * mp.sqrt(t))
    d2 = d1 - sigma * mp.sqrt(t)
    return mp.log(s * mp.ncdf(d1) - k * mp.exp(-r * t) * mp.ncdf(d2))


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [6, 1, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 1e-9])
@pytest.mark.parametrize("spread", [1e-3, 1, 10])
def test_compute_log_price_matches_mpmath_in_value_and_order(sigma, spread):
    rng = np.random.default_rng(0)
    g = rng.lognormal(0, spread, (4, 10))
    entropy = sigma * rng.uniform(1, 1.5, g.shape)
    p_label = np.repeat([[1], [0.5], [1e-4], [1e-30]], 10, axis=1)
    actual = compute_log_price(X, g, entropy, p_label, "black_scholes")
    for v, prices in enumerate(actual):
        expected = [
            compute_exact_log_price(
                g[v, k] * (1 + x), 2 * g[v, -1], entropy[v, k], p_label[v, -1], x
            )
            for k, x in enumerate(X)
        ]
        assert prices == pytest.approx([float(price) for price in expected], rel=1e-9, abs=1e-8)
        assert list(prices.argsort()) == sorted(range(10), key=expected.__getitem__)


@pytest.mark.parametrize("sigma", [1, 1e-2, 2e-4, 5e-5, 1e-6, 1e-9])
def test_compute_log_call_price_matches_mpmath_at_any_moneyness(sigma):
    for d in (-1e4, -201, -199, -30, -3, -0.5, 0, 0.5, 3, 30, 300):
        if abs(d * sigma) < 500:
            spot = np.exp(d * sigma)
            expected = float(compute_exact_log_price(spot, 1, sigma, 0, 1))
            assert compute_log_call_price(spot, 1, sigma, 0, 1) == pytest.approx(
                expected, rel=1e-9, abs=1e-8
            )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("spot", "strike", "sigma", "price"),
    [
        (0, 2, 1, 0),
        (0, 0, 1, 0),
        (0, 0, 0, 0),
        (3, 0, 1, 3),
        (3, 0, 0, 3),
        (3, 2, 0, 3 - 2 * np.exp(-0.25)),
        (1, 2, 0, 0),
        (3, 2, 1e-300, 3 - 2 * np.exp(-0.25)),
        (1, 2, 1e-300, 0),
    ],
)
def test_compute_log_call_price_at_limits(spot, strike, sigma, price):
    assert np.exp(compute_log_call_price(spot, strike, sigma, 0.5, 0.5)) == pytest.approx(
        price, abs=1e-12
    )

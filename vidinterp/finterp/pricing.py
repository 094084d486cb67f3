"""The Black-Scholes price of a prefix. The cheapest prefix is the video's optimal instant.

Prices of 1e-283 occur on real clips, and lower ones underflow, so only logarithms are computed.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erfcx, log_ndtr

from vidinterp.errors import InputError

__all__ = ["compute_log_call_price", "compute_log_price"]

DEFAULT_COST = "black_scholes"
GRADIENT_FREE_COST = "time_only"
COSTS = (DEFAULT_COST, GRADIENT_FREE_COST, "gradient_only", "spot")


def compute_log_price(
    x: ArrayLike,
    grad_norm: ArrayLike,
    entropy: ArrayLike,
    p_label: ArrayLike,
    cost: str = DEFAULT_COST,
) -> np.ndarray:
    """Return ln C of each prefix, with S = (1 + x)·G(x), K = 2·G(1), σ = entropy, r = p_label(1).

    Args:
        x: The observed fraction of the video, [steps], increasing to 1.
        grad_norm: G, [videos, steps], or [steps] for one video.
        entropy: In nats, with the shape of `grad_norm`.
        p_label: The true label's probability, with the shape of `grad_norm`.
        cost: "black_scholes", or an ablation: "time_only", "gradient_only" or "spot".
    """
    t, g, rate = np.asarray(x), np.asarray(grad_norm), np.asarray(p_label)[..., -1:]
    match cost:
        case "black_scholes":
            return compute_log_call_price(g * (1 + t), 2 * g[..., -1:], entropy, rate, t)
        case "time_only":
            return compute_log_call_price(1 + t, 2, entropy, rate, t)
        case "gradient_only":
            return compute_log_call_price(g, g[..., -1:], entropy, rate, t)
        case "spot":
            with np.errstate(divide="ignore"):
                return np.log(g * (1 + t))
    raise InputError(f"cost must be one of {', '.join(map(repr, COSTS))}, got {cost!r}.")


@np.errstate(all="ignore")
def compute_log_call_price(
    spot: ArrayLike, strike: ArrayLike, volatility: ArrayLike, rate: ArrayLike, time: ArrayLike
) -> np.ndarray:
    """Return ln C for a European call, C = S·Φ(d1) − K·e^(−rt)·Φ(d2). A price of 0 gives −inf.

    Args:
        spot: S.
        strike: K.
        volatility: σ.
        rate: r.
        time: t.
    """
    s, k, sigma, r, t = (np.asarray(v, float) for v in (spot, strike, volatility, rate, time))
    log_s = np.log(s)
    moneyness = log_s - np.log(k) + r * t
    spread = sigma * np.sqrt(t)
    d = moneyness / spread
    d1, d2 = d + spread / 2, d - spread / 2

    # C = S·Φ(d1)·(1 − e^(−log_ratio)), where log_ratio compares the two terms of C.
    log_phi1 = log_ndtr(d1)
    log_ratio = moneyness + log_phi1 - log_ndtr(d2)
    # That difference cancels where d1 ≈ d2. It is also the integral of `_compute_slope` from d2 to
    # d1, and the midpoint rule is accurate over so short a range.
    is_narrow = spread < 1e-4 * np.maximum(1, np.abs(d))
    log_ratio = np.where(is_narrow, spread * _compute_slope(d), log_ratio)
    log_price = log_s + log_phi1 + np.log(-np.expm1(-log_ratio))

    # With σ, S or K at 0, the price is max(S − K·e^(−rt), 0).
    limit = np.where(moneyness > 0, log_s + np.log(-np.expm1(-moneyness)), -np.inf)
    return np.where(np.isfinite(d), log_price, limit)


def _compute_slope(d: np.ndarray) -> np.ndarray:
    """Compute the derivative of ln(Φ(d)/φ(d)), from its series where the exact form cancels."""
    exact = d + np.sqrt(2 / np.pi) / erfcx(-d / np.sqrt(2))
    return np.where(d > -200, exact, -(1 - (2 - 10 / d**2) / d**2) / d)

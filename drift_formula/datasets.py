"""Simulated data with known effects, for examples and tests. Nothing here is a real record."""

import numpy as np
import pandas as pd

__all__ = ["fire_call_effects", "fire_call_survival", "simulate_fire_calls"]

_DISTRICTS = (
    "Alderney Cross and Saltmarsh",
    "Ashcombe upon Merrow",
    "Barrowgate and Tanners Green",
    "Bellfounders Quarter",
    "Birchanger Heath",
    "Blackthorn and Weirside",
    "Brambleton Common",
    "Candlewick and Old Harbour",
    "Chalkpit Rise",
    "Coldharbour and Fennimore",
    "Coppersmith Fields",
    "Dunmere and Little Ferry",
    "Eastwold Garden Suburb",
    "Elmstead Hollow",
    "Fallowmere and Kiln Lane",
    "Foxglove Park",
    "Glassmakers Wharf",
    "Greyfriars and Millrace",
    "Harrowdene Village",
    "Hazelmouth and Ropewalk",
    "Ironbridge Meadows",
    "Juniper Hill and Larkfield",
    "Kingsferry upon Merrow",
    "Lanternmakers Row",
    "Marlpool and Netherby",
    "Northwold Reservoirs",
    "Orchard End and Pennywell",
    "Quarrymans Gate",
    "Rushbrook and Sallow Vale",
    "St Aldith without the Walls",
    "Thistledown and Upper Lea",
    "Wheelwrights Common",
    "Yarrowfield and Westmoor",
)
_CENTRE = (45.0, 10.0)
# The city's radius in degrees of latitude and longitude. Their ratio is the cosine of the latitude,
# so that distances are not distorted.
_RADIUS = (0.14, 0.198)
_CENSORED_AT = 600.0
# The baseline is log-logistic, so that its hazard rises and falls and no Weibull model is true.
_MEDIAN, _SHAPE = 320.0, 4.5

_ORDER = np.arange(len(_DISTRICTS))
# District centres lie on a sunflower spiral, which spreads them evenly. In this order the district
# effects have no spatial trend.
_DISTRICT_CENTRES = np.sqrt((_ORDER + 0.5) / len(_ORDER)) * np.exp(
    1j * np.pi * (3 - np.sqrt(5)) * _ORDER
)
_DISTRICT_EFFECTS = 0.35 * np.sin(_ORDER**2)


def _boundary(angle: np.ndarray) -> np.ndarray:
    """Return the distance from the centre to the city's edge, in each direction."""
    waves = ((0.13, 2, 1.2), (0.12, 3, 0.5), (0.08, 5, 2.0), (0.04, 9, 0.0))
    return 1 + np.sum([size * np.sin(turns * angle + phase) for size, turns, phase in waves], 0)


def simulate_fire_calls(n: int = 5000, seed: int = 0) -> pd.DataFrame:
    """Simulate the seconds until a fire engine arrives, in an invented city.

    Hazards are proportional. The log hazard ratio is the sum of a daily cycle, a smooth surface
    and an effect for each of 33 districts. A higher hazard is a quicker arrival.

    Parameters
    ----------
    n : int
        The number of calls.
    seed : int
        The same seed gives the same calls. The true effects do not depend on it.

    Returns
    -------
    DataFrame
        ``time`` in seconds, censored at 600; ``event``, 1 if the engine had arrived by then;
        ``hour`` of the day, from 0 to 24; ``lat``, ``lon`` and ``district``.

    See Also
    --------
    fire_call_effects, fire_call_survival : The true effects and survival probabilities.

    Examples
    --------
    >>> fires = simulate_fire_calls(1000)
    >>> list(fires.columns), fires["district"].nunique()
    (['time', 'event', 'hour', 'lat', 'lon', 'district'], 33)
    """
    random = np.random.default_rng(seed)
    angle = random.uniform(0, 2 * np.pi, n)
    # An exponent of 0.5 would be uniform on the disc, so calls are denser near the centre.
    in_disc = random.uniform(size=n) ** 0.62 * np.exp(1j * angle)
    place = in_disc * _boundary(angle)
    nearest, distance = np.zeros(n, dtype=int), np.full(n, np.inf)
    for position, centre in enumerate(_DISTRICT_CENTRES):
        to_centre = np.abs(in_disc - centre)
        nearest[to_centre < distance] = position
        distance = np.minimum(distance, to_centre)
    by_day = random.uniform(size=n) < 0.5
    hour = np.where(by_day, random.normal(17, 4, n), random.uniform(0, 24, n)) % 24
    calls = pd.DataFrame(
        {
            "hour": hour,
            "lat": _CENTRE[0] + _RADIUS[0] * place.imag,
            "lon": _CENTRE[1] + _RADIUS[1] * place.real,
            "district": np.array(_DISTRICTS, dtype=object)[nearest],
        }
    )
    hazard_ratio = np.exp(fire_call_effects(calls).to_numpy().sum(axis=1))
    time = _MEDIAN * np.expm1(random.exponential(size=n) / hazard_ratio) ** (1 / _SHAPE)
    calls.insert(0, "time", np.minimum(time, _CENSORED_AT))
    calls.insert(1, "event", (time <= _CENSORED_AT).astype(int))
    return calls


def fire_call_effects(calls: pd.DataFrame) -> pd.DataFrame:
    """Return the true log hazard ratios of `simulate_fire_calls`.

    Each effect is identified only up to a constant, so centre both before comparing.

    Parameters
    ----------
    calls : DataFrame
        Any of the columns ``hour``, ``lat`` with ``lon``, and ``district``. The result of
        ``partial_effect`` is accepted.

    Returns
    -------
    DataFrame
        The effects ``hour``, ``place`` and ``district``, as far as ``calls`` has their columns, on
        the index of ``calls``.

    Examples
    --------
    >>> fire_call_effects(pd.DataFrame({"hour": [4.0, 21.0]}))["hour"].round(2).tolist()
    [-0.46, 0.32]
    """
    effects = pd.DataFrame(index=calls.index)
    if "hour" in calls:
        turn = 2 * np.pi * calls["hour"].to_numpy(dtype=float) / 24
        effects["hour"] = -0.25 * np.cos(turn - 1.3) - 0.22 * np.cos(2 * turn - 2.0)
    if "lat" in calls and "lon" in calls:
        north = (calls["lat"].to_numpy(dtype=float) - _CENTRE[0]) / _RADIUS[0]
        east = (calls["lon"].to_numpy(dtype=float) - _CENTRE[1]) / _RADIUS[1]
        bumps = ((0.9, 0.0, 0.0, 0.45), (0.7, -0.6, -0.45, 0.25), (-0.7, 0.55, 0.35, 0.28))
        effects["place"] = sum(
            height * np.exp(-((east - x) ** 2 + (north - y) ** 2) / (2 * width**2))
            for height, x, y, width in bumps
        )
    if "district" in calls:
        truth = pd.Series(_DISTRICT_EFFECTS, index=_DISTRICTS)
        effects["district"] = truth.reindex(calls["district"].astype(object)).to_numpy()
    return effects


def fire_call_survival(calls: pd.DataFrame, time: float) -> pd.Series:
    """Return the true probability that no engine has arrived after ``time`` seconds.

    Parameters
    ----------
    calls : DataFrame
        With ``hour``, ``lat``, ``lon`` and ``district``.
    time : float

    Returns
    -------
    Series
        On the same index.

    Examples
    --------
    >>> bool(fire_call_survival(simulate_fire_calls(10), 300).between(0, 1).all())
    True
    """
    effects = fire_call_effects(calls[["hour", "lat", "lon", "district"]])
    hazard_ratio = np.exp(effects.sum(axis=1, skipna=False))
    return np.exp(-np.log1p((time / _MEDIAN) ** _SHAPE) * hazard_ratio).rename("survival")

"""Tests of whether numbers are quantities, or digits that spell a date, a time or an identifier.

Each takes a column's distinct values in ascending order. All thresholds are rules of thumb.
"""

import numpy as np

_YEARS = 1800, 2200
_EPOCH_SECONDS, _ANY_EPOCH_SECONDS = (1.1e9, 2.0e9), (6e8, 2.6e9)
"""From 2004 to 2033, and from 1989 to 2052."""
_NEARLY_ALL = 0.98
_MIN_VALUES = 20
_MIN_CODES, _MIN_EXPECTED_TIES = 50, 12


def are_dates(values: np.ndarray, is_named: bool) -> bool:
    """YYYYMMDD with or without a time, YYYYMM, YYMMDD, DDMMYYYY or MMDDYYYY."""
    day_first = _is_day(values // 10**4 % 100, values // 10**6) | _is_day(
        values // 10**6, values // 10**4 % 100
    )
    dates = [values // 100**parts for parts in range(4)]
    short = _is_day(values // 100 % 100, values % 100) & (values < 10**6)
    # Each format with the values that it takes to rule out chance.
    formats = [
        *((_is_year(d // 10**4) & _is_day(d // 100 % 100, d % 100), 3) for d in dates),
        (_is_year(values % 10**4) & day_first, 5),
        (_is_year(values // 100) & _is_day(values % 100, 1), 6),
        (short & (values[-1] > 10**4) & (len(np.unique(values // 100 % 100)) > 2), _MIN_VALUES),
    ]
    return any(
        len(values) >= (least // 3 if is_named else least) and is_valid.mean() >= _NEARLY_ALL
        for is_valid, least in formats
    )


def are_clock_times(values: np.ndarray, is_named: bool) -> bool:
    """HHMM or HHMMSS: over several hours, the minutes and seconds never reach 60."""
    times = values // 100 if values[-1] > 2400 else values
    is_valid = (times <= 2400) & (times % 100 < 60) & (values % 100 < 60)
    # Small counts and round amounts pass by their nature, and prove nothing.
    telling = times[(times >= 100) & (values % 50 != 0 if times is values else times % 50 != 0)]
    return bool(
        is_valid.mean() >= _NEARLY_ALL
        and len(telling) >= (8 if is_named else _MIN_VALUES)
        and len(np.unique(telling // 100)) >= (2 if is_named else 4)
        and np.mean(telling % 100 >= 30) >= 0.2
    )


def are_epoch_times(values: np.ndarray, is_named: bool) -> bool:
    """Seconds since 1970, or thousandths, millionths or billionths of them."""
    for seconds in (values / 1000**power for power in range(4)):
        if is_named:
            first, middle, last = np.quantile(seconds, [0.05, 0.5, 0.95])
            low, high = _ANY_EPOCH_SECONDS
            has_births = first < -1e7 and last - first > 3e8  # no duration is negative
            if (first >= low or has_births) and max(abs(middle), last) <= high:
                return True
        low, high = _EPOCH_SECONDS
        if low <= seconds[0] and seconds[0] + 600 <= seconds[-1] <= high:
            return len(values) >= _MIN_VALUES and bool(np.mean(seconds % 10**4 == 0) < 0.5)
    return False


def width(values: np.ndarray) -> int:
    """The number of digits that most values have, or 0. Some may have lost a leading zero."""
    digits = np.bincount(np.log10(values).astype(int) + 1)
    is_fixed = digits.max() >= 0.8 * len(values) and len(digits) <= digits.argmax() + 2
    return int(digits.argmax()) if is_fixed else 0


def are_codes(values: np.ndarray) -> bool:
    """Long numbers of one width that are spread evenly, or in blocks such as area codes. A
    quantity has a peak and tails, and is often rounded."""
    if len(values) < _MIN_CODES or width(values) < 8 or np.mean(values % 10 == 0) > 0.5:
        return False
    low, first, third, high = np.quantile(values, [0, 0.25, 0.75, 1])
    is_even = third - first >= 0.42 * (high - low)
    return bool(is_even or 20 * np.median(np.diff(values)) * len(values) < third - first)


def are_serial(values: np.ndarray, cells: int) -> bool:
    """Whether they repeat far less than so many measurements would (the birthday problem)."""
    if cells < _MIN_CODES or _is_year(values).all():
        return False
    first, third = np.quantile(values, [0.25, 0.75])
    expected = (len(values) / 2) ** 2 / (2 * (third - first + 1))
    ties = cells - len(values)
    return bool(expected >= _MIN_EXPECTED_TIES and ties <= min(expected / 10, cells / 50))


def _is_year(values: np.ndarray) -> np.ndarray:
    return (_YEARS[0] <= values) & (values <= _YEARS[1])


def _is_day(month: np.ndarray, day: np.ndarray | int) -> np.ndarray:
    return (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)

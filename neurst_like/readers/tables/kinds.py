"""Infers what each column holds, from all its cells."""

import collections
import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from neurst_like.readers.tables import cells, times

if TYPE_CHECKING:  # It imports pyarrow, which a job that reads no table is spared.
    from neurst_like.readers.tables.values import Column

_FORMATS = (times.EVIDENT, *times.ORDERS, times.CLOCK)


@dataclasses.dataclass
class Tally:
    """What the cells of one column look like.

    Attributes:
        filled: How many are not gaps. The next three counts are parts of it.
        numbers: Such as `1,5`, and also `12 kg`.
        quantities: Such as `150kg`.
        dates: Dates and times of day.
        plain: Whether all are as programs write numbers.
        by_format: How many are dates in each format.
        needs_order: The first date whose order is not evident, such as `01/02/2024`.
    """

    filled: int = 0
    numbers: int = 0
    quantities: int = 0
    dates: int = 0
    plain: bool = True
    by_format: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    needs_order: str = ""
    _low: float = np.inf
    _high: float = -np.inf
    _rounding: float = 0.0

    def add(self, column: "Column") -> None:
        if (values := column.plain) is not None:
            values = values[~np.isnan(values)]
            self.filled, self.numbers = self.filled + len(values), self.numbers + len(values)
            self._measure(values)
            return
        filled, numbers = ~column.matches(cells.GAP), column.matches(cells.NUMERIC)
        self.plain &= not filled.any()
        self.filled += filled.sum()
        self.numbers += numbers.sum()
        self.quantities += (column.matches(cells.QUANTITY) & ~numbers).sum()
        if numbers.any():  # The decimal mark is not settled yet.
            point = column.numbers(".")
            self._measure(np.where(np.isinf(point), column.numbers(","), point))
        if column.matches(times.POSSIBLE).any():
            self._add_dates(column)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would change a whole number, or blur what tells the values apart."""
        spread = self._high - self._low
        # A smaller spread is only the noise of someone's arithmetic.
        return self._rounding >= 0.5 or 1e-12 * abs(self._high) < spread < 1e3 * self._rounding

    def date_format(self, order: str | None) -> str | None:
        """The format that fits most cells, or None if two orders fit equally many."""
        offered = (order, times.CLOCK) if order else _FORMATS
        most = max(self.by_format[form] for form in offered)
        best, *rivals = (form for form in offered if self.by_format[form] == most)
        return None if best in times.ORDERS and set(rivals) & set(times.ORDERS) else best

    def _measure(self, values: np.ndarray) -> None:
        if (values := values[np.isfinite(values)]).size:
            self._low, self._high = min(self._low, values.min()), max(self._high, values.max())
            self._rounding = max(self._rounding, np.abs(values - values.astype(np.float32)).max())

    def _add_dates(self, column: "Column") -> None:
        valid = {form: np.isfinite(column.seconds(form)) for form in _FORMATS}
        self.dates += (any_format := np.any([*valid.values()], axis=0)).sum()
        self.by_format.update({form: rows.sum() for form, rows in valid.items()})
        for row in np.flatnonzero(any_format & ~valid[times.EVIDENT])[:1]:
            self.needs_order = self.needs_order or column.cell(row)

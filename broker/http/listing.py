"""Filters, sorting, pages and columns, the same for every list."""

from collections.abc import Awaitable, Callable, Iterable
from operator import itemgetter
from typing import Any, TypeVar

from msgspec import json
from starlette.responses import Response

from broker.catalog.patterns import Pattern
from broker.http.calls import ApiError, ApiRequest, Json, bad_request, json_response
from broker.pacing import paced, paced_sort

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 500
MAX_COLUMNS = 100
DESCRIBED_AT_ONCE = 250

# What a list is charged for each thing: to refer to it, to describe it, and to keep its row.
REFERENCE_BYTES, DESCRIPTION_BYTES, ROW_OVERHEAD_BYTES = 32, 2000, 300

T = TypeVar("T")
Describe = Callable[[list[T]], Awaitable[Iterable[Json]]]
Columns = dict[str, "Columns | None"]  # None stands for the whole value.
Rank = tuple[int, float, str, int]


async def listing(call: ApiRequest, rows: Iterable[Json]) -> Response:
    """`rows` should be lazy. It is evaluated a little at a time, as the client reads."""
    answer = ListAnswer(call)
    await answer.add(rows)
    return await answer.finish()


async def costly_listing(
    call: ApiRequest, things: list[T], name_of: Callable[[T], str], describe: Describe[T]
) -> Response:
    """Describes only the page that is asked for, unless the order depends on the descriptions."""
    answer = ListAnswer(call)
    described = min(len(things), DESCRIBED_AT_ONCE)
    await answer.reserve(len(things) * REFERENCE_BYTES + described * DESCRIPTION_BYTES)
    chosen = await answer.choose(things, name_of)
    async for start in paced(range(0, len(chosen), DESCRIBED_AT_ONCE)):
        await answer.add(await describe(chosen[start : start + DESCRIBED_AT_ONCE]))
    return await answer.finish()


def single(call: ApiRequest, item: Json) -> Response:
    return json_response(_selected(item, _columns(call)))


def is_wanted(call: ApiRequest, field: str) -> bool:
    """Whether the answer may show the field, or be sorted by it."""
    columns = _columns(call)
    return columns is None or field in columns or call.request.query_params.get("sort") == field


class ListAnswer:
    """Takes the rows of a list, and answers with those that the query asks for.

    A whole list in its own order is sent as it is made. Otherwise the rows that may still belong
    to the answer are kept, encoded, until all have been seen.
    """

    def __init__(self, call: ApiRequest) -> None:
        query = call.request.query_params
        self._memory, self._writer, self._columns = call.memory, call.writer, _columns(call)
        self._matches = _name_filter(call)
        self._searched = query.get("search_in", "name").split(",")[:MAX_COLUMNS]
        self._order = query["sort"].split(".") if query.get("sort") else []
        self._is_reversed = call.flag("sort_reverse")
        self._page: tuple[int, int] | None = None  # Its number and size.
        self._wanted = slice(0, None)
        if "page" in query:
            self._page = number, size = _page(call)
            self._wanted = slice((number - 1) * size, number * size)
        self._total = self._matching = self._written = 0
        self._is_chosen = False  # Every row that comes belongs to the answer, in that order.
        self._kept: list[tuple[Rank, bytes]] = []
        self._kept_bytes = self._base_bytes = 0

    async def reserve(self, size_bytes: int) -> None:
        """Charge what making the rows takes."""
        self._base_bytes = size_bytes
        await self._memory.reserve_answer(size_bytes)

    async def choose(self, things: list[T], name_of: Callable[[T], str]) -> list[T]:
        """Return the things that the answer may need, judging by their names alone."""
        matching = things
        if matches := self._matches:
            matching = [thing async for thing in paced(things) if matches(name_of(thing))]
        if self._order not in ([], ["name"]):
            self._total, self._matches = len(things) - len(matching), None
            return matching
        self._total, self._matching, self._is_chosen = len(things), len(matching), True
        self._require_page()
        if self._order:
            matching = await paced_sort(matching, name_of)
        return (matching[::-1] if self._is_reversed else matching)[self._wanted]

    async def add(self, rows: Iterable[Json]) -> None:
        must_keep = self._order or self._is_reversed or self._page
        async for row in paced(rows):
            if self._is_chosen:
                await self._write(self._encoded(row))
                continue
            self._total += 1
            texts = (str(row.get(field) or "") for field in self._searched)
            if not self._matches or any(map(self._matches, texts)):
                self._matching += 1
                await (self._keep(row) if must_keep else self._write(self._encoded(row)))

    async def finish(self) -> Response:
        self._require_page()
        await self._sort_kept()
        async for _, encoded in paced(self._kept[self._wanted]):
            await self._write(encoded)
        if not self._written:
            await self._begin()
        await self._writer.end_array()
        if self._page:
            counts = {
                "page": self._page[0],
                "page_size": self._page[1],
                "page_count": -(-self._matching // self._page[1]),
                "total_count": self._total,
                "filtered_count": self._matching,
                "item_count": self._written,
            }
            await self._writer.write(b"," + json.encode(counts).removeprefix(b"{"))
        return self._writer.finish()

    def _require_page(self) -> None:
        if self._page and self._page[0] > (last := max(1, -(-self._matching // self._page[1]))):
            raise ApiError(400, "page_out_of_range", f"page_out_of_range: the last page is {last}")

    def _encoded(self, row: Json) -> bytes:
        return json.encode(_selected(row, self._columns))

    async def _begin(self) -> None:
        await self._writer.write(b'{"items":' if self._page else b"")
        await self._writer.begin_array()

    async def _write(self, encoded: bytes) -> None:
        if not self._written:
            await self._begin()
        self._written += 1
        await self._writer.write_element(encoded)

    async def _keep(self, row: Json) -> None:
        end, encoded = self._wanted.stop, self._encoded(row)
        self._kept_bytes += len(encoded) + ROW_OVERHEAD_BYTES
        await self._memory.reserve_answer(self._base_bytes + self._kept_bytes)
        self._kept.append(((*_rank(row, self._order), self._matching), encoded))
        if end is not None and len(self._kept) >= 2 * end:
            await self._sort_kept()
            del self._kept[end:]
            self._kept_bytes = sum(len(kept) + ROW_OVERHEAD_BYTES for _, kept in self._kept)

    async def _sort_kept(self) -> None:
        self._kept = await paced_sort(self._kept, itemgetter(0), self._is_reversed)


def _page(call: ApiRequest) -> tuple[int, int]:
    try:
        size = call.number("page_size", DEFAULT_PAGE_SIZE, 1, MAX_PAGE_SIZE)
        return call.number("page", 1, 1, 1 << 31), size
    except ApiError as error:
        raise ApiError(400, "invalid_pagination_parameters", error.reason) from None


def _name_filter(call: ApiRequest) -> Callable[[str], bool] | None:
    if not (text := call.request.query_params.get("name")):
        return None
    if not call.flag("use_regex"):
        lowered = text.lower()
        return lambda name: lowered in name.lower()
    pattern = Pattern(f"(?i){text}")

    def matches(name: str) -> bool:
        if (is_match := pattern.search(name)) is None:
            raise pattern.too_slow(name)
        return is_match

    return matches


def _rank(item: Any, path: list[str]) -> tuple[int, float, str]:
    for key in path:
        item = item.get(key) if isinstance(item, dict) else None
    if item is None or not path:
        return 0, 0, ""
    return (1, item, "") if isinstance(item, int | float) else (2, 0, str(item))


def _columns(call: ApiRequest) -> Columns | None:
    names = [name for name in call.request.query_params.get("columns", "").split(",") if name]
    if len(names) > MAX_COLUMNS:
        raise bad_request(f"at most {MAX_COLUMNS} columns can be chosen")
    columns: Columns = {}
    for name in names:
        *parents, last = name.strip().split(".")
        level: Columns | None = columns
        for key in parents:
            level = None if level is None else level.setdefault(key, {})
        if level is not None:
            level[last] = None
    return columns or None


def _selected(value: Any, columns: Columns | None) -> Any:
    if columns is None or not isinstance(value, dict):
        return value
    return {key: _selected(value[key], below) for key, below in columns.items() if key in value}

"""Filters, sorting, pages and columns, the same for every list."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response

from broker.catalog.patterns import Pattern
from broker.http.calls import ApiRequest, Json, bad_request, json_response
from broker.pacing import paced

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 500
MAX_COLUMNS = 100

T = TypeVar("T")
Describe = Callable[[list[T]], Awaitable[list[Json]]]


async def listing(call: ApiRequest, items: Iterable[Json]) -> Response:
    """`items` may be lazy, and is then evaluated a little at a time."""

    async def as_they_are(chosen: list[Json]) -> list[Json]:
        return chosen

    rows = [item async for item in paced(items)]
    return await costly_listing(call, rows, lambda row: str(row.get("name", "")), as_they_are)


async def costly_listing(
    call: ApiRequest, things: list[T], name_of: Callable[[T], str], describe: Describe[T]
) -> Response:
    """Describes only the page that is asked for, unless the order depends on the descriptions."""
    query = call.request.query_params
    matching = await _filtered(call, things, name_of)
    page = _page(call, len(matching)) if "page" in query else None
    wanted = slice(None)
    if page:
        wanted = slice((page["page"] - 1) * page["page_size"], page["page"] * page["page_size"])
    order, step = query.get("sort", ""), -1 if call.flag("sort_reverse") else 1
    if order in ("", "name"):
        ordered = sorted(matching, key=name_of) if order else matching
        items = await describe(ordered[::step][wanted])
    else:
        path = order.split(".")
        items = sorted(await describe(matching), key=lambda item: _rank(item, path))[::step][wanted]
    encode, columns = msgspec.json.encode, _columns(call)
    encoded = [msgspec.Raw(encode(_selected(item, columns))) async for item in paced(items)]
    if page is None:
        return json_response(encoded)
    counts = {"total_count": len(things), "filtered_count": len(matching), "item_count": len(items)}
    return json_response({"items": encoded, **page, **counts})


def single(call: ApiRequest, item: Json) -> Response:
    return json_response(_selected(item, _columns(call)))


async def _filtered(call: ApiRequest, things: list[T], name_of: Callable[[T], str]) -> list[T]:
    text = call.request.query_params.get("name")
    if not text:
        return things
    if not call.flag("use_regex"):
        text = text.lower()
        return [thing async for thing in paced(things) if text in name_of(thing).lower()]
    pattern, matching = Pattern(f"(?i){text}"), []
    async for thing in paced(things):
        if (matches := pattern.search(name_of(thing))) is None:
            raise pattern.too_slow(name_of(thing))
        if matches:
            matching.append(thing)
    return matching


def _page(call: ApiRequest, count: int) -> dict[str, int]:
    size = call.number("page_size", DEFAULT_PAGE_SIZE, 1, MAX_PAGE_SIZE)
    number, page_count = call.number("page", 1, 1, 1 << 31), -(-count // size)
    if number > max(1, page_count):
        raise bad_request(f"page_out_of_range: the last page is {max(1, page_count)}")
    return {"page": number, "page_size": size, "page_count": page_count}


def _rank(item: Any, path: list[str]) -> tuple[int, float, str]:
    for key in path:
        item = item.get(key) if isinstance(item, dict) else None
    if item is None:
        return 0, 0, ""
    return (1, item, "") if isinstance(item, int | float) else (2, 0, str(item))


def _columns(call: ApiRequest) -> list[list[str]]:
    names = [name for name in call.request.query_params.get("columns", "").split(",") if name]
    if len(names) > MAX_COLUMNS:
        raise bad_request(f"at most {MAX_COLUMNS} columns can be chosen")
    return [name.strip().split(".") for name in names]


def _selected(item: Json, columns: list[list[str]]) -> Json:
    if not columns or [] in columns:
        return item
    below: dict[str, list[list[str]]] = {}
    for first, *rest in columns:
        if first in item:
            below.setdefault(first, []).append(rest)
    return {
        key: _selected(item[key], rest) if isinstance(item[key], dict) else item[key]
        for key, rest in below.items()
    }

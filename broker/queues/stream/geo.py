"""The shapes that a consumer may filter by. Coordinates are in degrees."""

from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise
from math import asin, cos, inf, radians, sin, sqrt
from typing import Any

EARTH_RADIUS_KM = 6371.0
MAX_POLYGON_POINTS = 1000

Shape = Callable[[float, float], bool]  # Whether it holds a latitude and longitude.


def number_within(value: object, lowest: float, highest: float) -> float | None:
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return float(value) if lowest <= value <= highest else None
    return None


def _require(value: object, name: str, lowest: float, highest: float) -> float:
    number = number_within(value, lowest, highest)
    if number is None:
        raise ValueError(f"'{name}' must be a number from {lowest} to {highest}, not {value!r}")
    return number


def _circle(table: dict[str, Any]) -> Shape:
    centre_lat = _require(table.get("lat"), "lat", -90, 90)
    centre_lon = _require(table.get("lon"), "lon", -180, 180)
    radius_km = _require(table.get("radius_km"), "radius_km", 0, inf)

    def holds(lat: float, lon: float) -> bool:
        north, east = sin(radians(lat - centre_lat) / 2), sin(radians(lon - centre_lon) / 2)
        haversine = north**2 + cos(radians(lat)) * cos(radians(centre_lat)) * east**2
        return 2 * EARTH_RADIUS_KM * asin(min(1.0, sqrt(haversine))) <= radius_km

    return holds


def _box(table: dict[str, Any]) -> Shape:
    south = _require(table.get("min_lat"), "min_lat", -90, 90)
    north = _require(table.get("max_lat"), "max_lat", south, 90)
    west = _require(table.get("min_lon"), "min_lon", -180, 180)
    east = _require(table.get("max_lon"), "max_lon", -180, 180)
    if west > east:  # It crosses the 180th meridian.
        return lambda lat, lon: south <= lat <= north and not east < lon < west
    return lambda lat, lon: south <= lat <= north and west <= lon <= east


def _polygon(table: dict[str, Any]) -> Shape:
    pairs = table.get("points")
    if not (
        isinstance(pairs, list)
        and 3 <= len(pairs) <= MAX_POLYGON_POINTS
        and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    ):
        raise ValueError(f"'points' must be 3 to {MAX_POLYGON_POINTS} pairs of [lat, lon]")
    points = [(_require(a, "lat", -90, 90), _require(b, "lon", -180, 180)) for a, b in pairs]
    edges = list(pairwise([*points, points[0]]))

    def holds(lat: float, lon: float) -> bool:
        crossings_eastwards = sum(
            (lat_a > lat) != (lat_b > lat)
            and lon < lon_a + (lon_b - lon_a) * (lat - lat_a) / (lat_b - lat_a)
            for (lat_a, lon_a), (lat_b, lon_b) in edges
        )
        return crossings_eastwards % 2 == 1

    return holds


SHAPES: dict[str, Callable[[dict[str, Any]], Shape]] = {  # Each raises ValueError.
    "geo-within-radius": _circle,
    "geo-bbox": _box,
    "geo-polygon": _polygon,
}

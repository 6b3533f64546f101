"""Takes the fields out of a body in multipart/form-data, as `curl -F` and browsers upload it."""

from collections.abc import Collection

from broker.model.errors import InvalidRequestError
from broker.pacing import paced

MEDIA_TYPE = "multipart/form-data"
PARSED_AT_ONCE = 16 << 10
MOST_HEADER_BYTES = 2048  # A header is parsed in one turn.


class _Fields:
    """Collects the wanted fields from a parser's callbacks."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.found: dict[str, bytearray] = {}
        self._wanted = wanted
        self._header = bytearray()  # Its name and its value, with nothing between them.
        self._content: bytearray | None = None

    def on_part_begin(self) -> None:
        self._content = None

    def on_header_data(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]
        if len(self._header) > MOST_HEADER_BYTES:
            raise InvalidRequestError(f"a header in the form is over {MOST_HEADER_BYTES} bytes")

    def on_header_end(self) -> None:
        header, self._header = bytes(self._header), bytearray()
        name = _option(header, "name") if header.lower().startswith(b"content-disposition") else ""
        if name in self.found:
            raise InvalidRequestError(f"the form has more than one field '{name}'")
        if name in self._wanted:
            self._content = self.found[name] = bytearray()

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._content is not None:
            self._content += data[start:end]


def _option(header: str | bytes, name: str) -> str:
    from python_multipart.multipart import parse_options_header

    return parse_options_header(header)[1].get(name.encode(), b"").decode("latin-1")


async def form_fields(
    content_type: str, body: bytearray, wanted: Collection[str]
) -> dict[str, bytearray]:
    from python_multipart import MultipartParser  # Few nodes ever need it.

    if not (boundary := _option(content_type, "boundary")):
        raise InvalidRequestError("the form's Content-Type names no boundary")
    fields = _Fields(wanted)
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": fields.on_part_begin,
                "on_header_field": fields.on_header_data,
                "on_header_value": fields.on_header_data,
                "on_header_end": fields.on_header_end,
                "on_part_data": fields.on_part_data,
            },
        )
        async for start in paced(range(0, len(body), PARSED_AT_ONCE)):
            parser.write(bytes(body[start : start + PARSED_AT_ONCE]))
    except ValueError as error:
        raise InvalidRequestError(f"the form is malformed: {error}") from None
    return fields.found

"""Rewrites a pattern from PCRE, RabbitMQ's dialect, for the `regex` library.

What both read alike is left as it is. So is a malformed pattern, which the library then refuses.
"""

import regex

_ESCAPE = r"""
    (?P<quote>\\Q(?P<quoted>.*?)(?:\\E|\Z)|\\E)
  | (?P<character>
        \\x\{(?P<hex>[[:xdigit:]]{1,5})\} | \\x(?!\{)(?P<hex>[[:xdigit:]]?)(?![[:xdigit:]])
      | \\o\{(?P<octal>[0-7]{1,6})\} | \\c(?P<control>[ -~]) | \\e
    )
"""
_OUTSIDE_A_SET = regex.compile(
    _ESCAPE
    + r"""
  | (?P<reference>
        \\[gk]\{(?P<target>-?\w{1,32})\} | \\g(?P<target>-?\d{1,5}) | \\k[<'](?P<target>\w+)[>']
    )
  | (?P<call>\\g[<'](?P<callee>[-+]?\w+)[>'])
  | \\[pP]\{[^{}]*\} | \\N\{[A-Za-z][^{}]*\} | \\.
  | (?P<comment>\(\?\#[^)]*\))
  | (?P<option>\(\*(?:UTF8?|UCP|NO_START_OPT|NO_AUTO_POSSESS|LIMIT_[A-Z]+=\d+)\))
  | (?P<flags>\(\?(?P<on>[imsxJUX]*)(?:-(?P<off>[imsxJUX]*))?(?P<end>[:)]))
  | (?P<condition>\(\?\([<'](?P<tested>\w+)[>']\))
  | (?P<capture>\(\?'(?P<name>\w+)' | \(\?P?<\w+> | \((?![?*]))
  | (?P<group>\([?*])
  | \[\[:[<>]:\]\]
  | (?P<set>\[\^?+\]?+(?:\\Q.*?(?:\\E|\Z)|\\c.|\\.|\[:\^?[a-z]+:\]|[^]])*+\]?)
  | (?P<repeat>(?P<count>[*+?]|\{\d+(?:,\d*)?\})(?P<manner>[?+]?))
  | (?P<fuzzy>\{(?=(?:\d+<=?)?[deis]\}|[\d<=+,deis]*[deis][<,+:]))
  | .
    """,
    regex.VERBOSE | regex.DOTALL,
)
_INSIDE_A_SET = regex.compile(_ESCAPE + r"| \\N\{ | \\. | .", regex.VERBOSE | regex.DOTALL)

_SPACE = frozenset(" \t\n\v\f\r")
# PCRE reads a backslash before a letter without a meaning as that letter.
_PLAIN_LETTERS = {f"\\{letter}": letter for letter in "ijmqyFIJMOTY"}
_OUTSIDE_EQUIVALENTS = _PLAIN_LETTERS | {
    r"\C": r"[\s\S]",
    r"\H": r"[^\h]",
    r"\N": r"[^\n]",
    r"\v": r"[\n-\r\x85]",
    r"\V": r"[^\n-\r\x85]",
    r"\z": r"\Z",
    r"\Z": r"(?=\n?\Z)",
    "[[:<:]]": r"\m",
    "[[:>:]]": r"\M",
}
_INSIDE_EQUIVALENTS = (
    _PLAIN_LETTERS
    | {f"\\{letter}": letter for letter in "89gkzABCGKRXZ"}
    | {r"\H": r"\P{Blank}", r"\v": r"\p{Vert_Space}", r"\V": r"\P{Vert_Space}"}
)


def translate(pattern: str) -> str:
    return _Translator(pattern).run()


class _Translator:
    """Reads a pattern once, and follows the flags that the `regex` library is not to see."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self._captures = pattern, 0
        self._flags: list[set[str]] = [set()]  # For each group that is open.

    def run(self) -> str:
        parts, position = [], 0
        while token := _OUTSIDE_A_SET.match(self._pattern, position):
            position, is_extended = token.end(), "x" in self._flags[-1]
            if is_extended and token[0] == "#":
                position = self._pattern.find("\n", position) + 1 or len(self._pattern)
            elif not (is_extended and token[0] in _SPACE):
                parts.append(self._rewrite(token))
        return "".join(parts)

    def _rewrite(self, token: regex.Match[str]) -> str:
        text, name = (
            token[0],
            token["target"] or token["callee"] or token["tested"] or token["name"],
        )
        match token.lastgroup:
            case "quote" | "character":
                return _literal(token)
            case "reference":
                is_relative = name[0] == "-" and name[1:].isdecimal()
                return rf"\g<{self._captures + 1 + int(name) if is_relative else name}>"
            case "call":
                return f"(?{name})" if name.lstrip("-+").isdecimal() else f"(?&{name})"
            case "option":
                return ""
            case "flags":
                return self._set_flags(token["on"], token["off"] or "", token["end"])
            case "condition":
                return self._open(f"(?({name})")
            case "capture":
                self._captures += 1
                return self._open(f"(?P<{name}>" if name else text)
            case "group":
                return self._open(text)
            case "set":
                return _INSIDE_A_SET.sub(_rewrite_in_set, text)
            case "repeat" if "U" in self._flags[-1]:  # It swaps greedy and lazy.
                return token["count"] + {"": "?", "?": "", "+": "+"}[token["manner"]]
            case "fuzzy":  # To the library, `a{e}` would match nearly anything.
                return r"\{"
        if text == ")" and len(self._flags) > 1:
            self._flags.pop()
        return _OUTSIDE_EQUIVALENTS.get(text, text)

    def _open(self, text: str) -> str:
        self._flags.append(set(self._flags[-1]))
        return text

    def _set_flags(self, on: str, off: str, end: str) -> str:
        if end == ":":
            self._open(end)
        self._flags[-1] = (self._flags[-1] | set(on)) - set(off)
        on, off = (regex.sub("[xJUX]", "", letters) for letters in (on, off))
        flags = f"{on}-{off}" if off else on
        return f"(?{flags}{end}" if flags or end == ":" else ""


def _rewrite_in_set(token: regex.Match[str]) -> str:
    return _literal(token) if token.lastgroup else _INSIDE_EQUIVALENTS.get(token[0], token[0])


def _literal(token: regex.Match[str]) -> str:
    """Escape the characters that a quotation or a character's code stands for."""
    if token["quote"]:
        return regex.escape(token["quoted"] or "")
    if token["hex"] is not None:
        code = int(token["hex"] or "0", 16)
    elif token["octal"]:
        code = int(token["octal"], 8)
    else:
        code = ord(token["control"].upper()) ^ 0x40 if token["control"] else 0x1B
    return rf"\U{code:08x}"

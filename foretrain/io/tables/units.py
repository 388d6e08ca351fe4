"""The unit in a column's title, such as `Parameters (million)`, `total_gflops` or `C (PF-days)`."""

import functools
import re
import unicodedata
from typing import NamedTuple

_WORDS = {
    1e3: "thousand thousands",
    1e6: "million millions mil mill mio mln mn mm",
    1e9: "billion billions bil bill bln bn",
    1e12: "trillion trillions tn trn",
}
_LETTERS = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MULTIPLES = {word: factor for factor, words in _WORDS.items() for word in words.split()} | _LETTERS
_SI = ("kilo", "mega", "giga", "tera", "peta", "exa", "zetta", "yotta")
_PREFIXES = {form: 1e3**power for power, name in enumerate(_SI, 1) for form in (name, name[0])}
_SECONDS = {"d": 86_400, "h": 3600}

_START, _STOP = r"(?<![a-z\d])", r"(?![a-z\d])"
_PREFIX, _LETTER = "|".join(_PREFIXES), "|".join(_LETTERS)
_RATE_TIMES_TIME = re.compile(
    rf"{_START}({_PREFIX})[ _-]?f(?:lops?)?(?:[/_ -]?s)?[ _*·-]*(days?|d|hours?|h){_STOP}"
)
_FLOPS = re.compile(
    rf"{_START}({_PREFIX})[ _-]?flop(?:s|\(s\))?{_STOP}|(?<=[(\[])([gtpez])f(?=[)\]])"
)
_POWER = re.compile(
    rf"(?:{_START}|(?<![a-z])[x*/]\s*)(?:1e|10\s*(?:\^|\*\*)\s*)\+?(\d\d?){_STOP}"
    rf"|(?<=[(\[_])e(\d\d?){_STOP}"
)
_WORD = re.compile(
    rf"{_START}(?:in[ _])?({'|'.join(_WORDS.values()).replace(' ', '|')}){_STOP}(?:[ _]of)?"
)
# A lone letter is a unit only at an end of the title, or in brackets.
_LONE = re.compile(
    rf"(?<=[\s_(\[,/-])(?:in[ _])?({_LETTER})(?=[)\]]|$| (?:param|tok))"
    rf"|^({_LETTER})[ _]?(?=param|tok)"
)
_SPEED = re.compile(r"/\s*s(ec)?\b|per[\W_]*(s|sec|second|gpu|device|chip)\b")


class Title(NamedTuple):
    name: str  # Without the unit.
    factor: float


@functools.lru_cache(2**14)
def split_unit(title: str) -> Title:
    text = re.sub(r"10(?=[⁰¹²³⁴-⁹])", "10^", title).replace("\N{MULTIPLICATION SIGN}", "x")
    text = unicodedata.normalize("NFKC", text).replace("\N{EN DASH}", "-")
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])(?!FLOP|Flop)", " ", text).lower()
    factor = 1.0

    def take(found: re.Match[str], times: float, leave: str = "") -> None:
        nonlocal text, factor
        text, factor = f"{text[: found.start()]}{leave}{text[found.end() :]}", factor * times

    if found := _RATE_TIMES_TIME.search(text):
        take(found, _PREFIXES[found[1]] * _SECONDS[found[2][0]], "flops")
    elif _SPEED.search(text):
        return Title(title, 1.0)
    elif found := _FLOPS.search(text):
        take(found, _PREFIXES[found[1] or found[2]], "flops")
    if found := _POWER.search(text):
        take(found, 10.0 ** int(found[1] or found[2]))
    elif found := _WORD.search(text) or _LONE.search(text):
        take(found, _MULTIPLES[next(filter(None, found.groups()))])
    # In `C (FLOPs)` or `D (B tokens)`, the brackets only say what is counted.
    name = re.sub(
        r"(?<=\S)\s*[(\[]\s*(in )?(flops?|tokens?|params?|parameters?)?\s*[)\]]", "", text
    )
    name = name.strip(" _-,/")
    return Title(title if name == title.lower() else name, factor)

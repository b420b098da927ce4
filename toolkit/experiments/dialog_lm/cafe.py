"""The default corpus: orders in a cafe, whose later turns can be predicted only from the earlier ones."""

import json
from collections.abc import Iterator
from random import Random

DIALOGUES = 3000
_NAMES = ("Ada", "Bo", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivo", "Jun", "Kim", "Lena")
_PRICES = {"teas": 2, "coffees": 3, "scones": 4, "soups": 5, "salads": 6, "pies": 7}
_AMOUNTS = {"two": 2, "three": 3, "four": 4, "five": 5}
_PLACES = ("by the window", "in the garden", "at the counter", "near the stove")


def cafe_lines() -> Iterator[str]:
    """As JSONL. The same for every seed."""
    random = Random(0)
    for _ in range(DIALOGUES):
        yield json.dumps({"turns": [{"speaker": who, "text": text} for who, text in _order(random)]}) + "\n"


def _order(random: Random) -> Iterator[tuple[str, str]]:
    guest, item, amount, place = (random.choice(list(each)) for each in (_NAMES, _PRICES, _AMOUNTS, _PLACES))
    yield guest, random.choice(("I would like {} {}.", "May I have {} {}?", "Just {} {}, please.")).format(amount, item)
    if random.random() < 0.6:
        yield "Waiter", f"Of course, {guest}. Where will you sit?"
        yield guest, f"I will sit {place}."
        yield "Waiter", f"I will bring {amount} {item} to you {place}."
    else:
        yield "Waiter", f"Here are your {amount} {item}, {guest}."
    if random.random() < 0.6:
        yield guest, random.choice(("How much is that?", "What do I owe you?"))
        yield "Waiter", f"The {item} come to {_AMOUNTS[amount] * _PRICES[item]} pounds."
    yield guest, random.choice(("Thank you.", "Lovely, thanks.", "That is kind of you."))

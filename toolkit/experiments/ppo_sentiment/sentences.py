"""Find the sentences in a file that has one on each line, alone or in a table beside labels and ids."""

import csv
import io
import re
from pathlib import Path

from toolkit import ToolkitError
from toolkit.experiments.notices import notify
from toolkit.experiments.ppo_sentiment.trimmings import NUMBER, Row, data_rows, without_markdown
from toolkit.experiments.text_files import numbered_lines

# The first of these that a header has names the sentences' column.
_HEADINGS = ("prompt", "sentence", "text", "review", "reviewtext", "phrase", "content", "tweet", "comment", "body")
# A title may stand above the header.
_HEADER_ROWS = 5
# Two words, or a few characters of a script that has no spaces.
_WORDS = re.compile(r"[^\W\d_]\S*\s.*[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]{4}", re.DOTALL)
_LEADING_LABEL = re.compile(r"(?:(?:__label__\S+ )+|-?\d+[,;]|-?\d )(?=\s*\S)")
_TREE_OR_JSON = re.compile(r'\(\d \(|\{\s*"|\[\s*[{"]')


def read_sentences(path: Path) -> list[str]:
    sentences = _cells(path)
    if 2 * sum(bool(NUMBER.fullmatch(each)) for each in sentences) > len(sentences):
        raise ToolkitError(f"{path} holds numbers, such as {sentences[-1][:40]}, and no sentences. Move it elsewhere.")
    return sentences


def _cells(path: Path) -> list[str]:
    text = without_markdown([line for _, line in numbered_lines(path)], path)
    if not (rows := _rows(text, path)):
        return []
    if header := _named_header(rows):
        position, column = header
        rows = data_rows(rows[position + 1 :], column, path, header=rows[position][1])
    elif all(len(cells) == 1 for _, cells in rows):
        return _without_labels([cells[0] for _, cells in data_rows(rows, 0, path)], path)
    else:
        column = _sentence_column(rows, path)
        rows = data_rows(rows, column, path)
    for number, cells in rows:
        if len(cells) <= column:
            raise ToolkitError(f"{path}, line {number}, has no column {column + 1}, where the sentences are. Add it.")
    sentences = [cells[column] for _, cells in rows]
    # R and Kaggle's IMDB reviews quote each text, and put a backslash before the quotes in it.
    is_quoted = all(len(each) > 1 and each[0] == each[-1] == '"' for each in sentences)
    return [each[1:-1].replace('\\"', '"') for each in sentences] if is_quoted else sentences


def _rows(text: str, path: Path) -> list[Row]:
    suffix = path.suffix.lower()
    top = [line for line in text[: 2**14].split("\n") if line.strip()][:_HEADER_ROWS]
    headed = [each for each in "\t,;" if any(each in line and _is_header(line.split(each)) for line in top)]
    is_csv = suffix == ".csv" or (
        "\t" not in text and (headed or (suffix == ".tsv" and any(_regularity(top, each)[0] for each in ",;")))
    )
    if headed[:1] == ["\t"] or not is_csv:
        # In text, a quote is punctuation. In a table it is markup, unless one stands where no writer would put it.
        unquoted = re.sub(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])', "", text)
        has_markup = '"' not in unquoted and (suffix != ".txt" or "\t" in text)
        return _parse(text, "\t", has_markup, path)
    delimiter = headed[0] if headed else max(",;\t", key=lambda each: _regularity(top, each))
    rows = _parse(text, delimiter, True, path)
    body = rows[header[0] :] if (header := _named_header(rows)) else rows
    for number, cells in body:
        if len(cells) != len(body[0][1]):
            raise ToolkitError(
                f"{path}, line {number}, has {len(cells)} fields, but line {body[0][0]} has {len(body[0][1])}. "
                f"Put double quotes around a sentence that holds {delimiter!r}."
            )
    return rows


def _regularity(lines: list[str], delimiter: str) -> tuple[bool, bool]:
    """A comma in a sentence has a space after it, and does not come equally often in each line."""
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines]
    counts = [len(re.findall(f"{delimiter}(?! )", line)) for line in bare]
    return all(counts) and len(set(counts)) == 1, any(counts)


def _parse(text: str, delimiter: str, has_markup: bool, path: Path) -> list[Row]:
    if not has_markup:
        rows = [(number, line.split(delimiter)) for number, line in enumerate(text.split("\n"), 1)]
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            rows = [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise ToolkitError(
                f"{path}, line {reader.line_num}, is not a row of a table ({error}). Close each quoted field, and "
                "double the quotes within it."
            ) from None
    return [(number, [cell.strip() for cell in cells]) for number, cells in rows if "".join(cells).strip()]


def _heading(cell: str) -> str:
    return re.sub(r'[\s"_]', "", cell).casefold()


def _is_header(cells: list[str]) -> bool:
    names = [cell.strip('"') for cell in cells]
    # A sentence such as "Great, text" has a space after its comma.
    are_names = all(re.fullmatch(r"((?!\d)\w[\w:.-]*( \w+)?)?", name) for name in names)
    return are_names and any(_heading(name) in _HEADINGS for name in names)


def _named_header(rows: list[Row]) -> tuple[int, int] | None:
    """The header's place among the rows, and the column that it names."""
    for position, (_, cells) in enumerate(rows[:_HEADER_ROWS]):
        headings = list(map(_heading, cells))
        column = next((headings.index(each) for each in _HEADINGS if each in headings), None)
        others = (row for _, row in rows[:50] if row != cells)
        is_label = column is not None and any(row[column : column + 1] == [cells[column]] for row in others)
        if column is not None and not is_label and not any(map(NUMBER.fullmatch, filter(None, cells[:column]))):
            is_below_a_title = all(sum(map(bool, above)) < len(cells) for _, above in rows[:position])
            return (position, column) if is_below_a_title else None
    return None


def _column(rows: list[Row], index: int) -> list[str]:
    return [cells[index] for _, cells in rows if index < len(cells) and cells[index]]


def _repeats(cells: list[str]) -> bool:
    return 2 * len(set(cells)) <= len(cells)


def _sentence_column(rows: list[Row], path: Path) -> int:
    columns = [_column(rows, index) for index in range(max(len(cells) for _, cells in rows))]
    wordy = [i for i, cells in enumerate(columns) if 2 * sum(bool(_WORDS.search(each)) for each in cells) >= len(rows)]
    words = [i for i, cells in enumerate(columns) if 2 * sum(each[0].isalpha() for each in cells) > len(rows)]
    found = [i for i in wordy if not _repeats(columns[i])] or wordy or [i for i in words if not _repeats(columns[i])]
    if len(found) > 1 and found[0] == 0 and path.suffix.lower() != ".csv":
        notify(f"Several columns of {path} hold text, and the first is read. To choose another, head it 'text'.")
    elif len(found) != 1:
        doubt = f"columns {' and '.join(str(each + 1) for each in found)} hold" if found else "no column holds"
        raise ToolkitError(f"In {path}, {doubt} sentences. Add a header row in which 'text' names the one to read.")
    return found[0]


def _without_labels(lines: list[str], path: Path) -> list[str]:
    if all(map(_TREE_OR_JSON.match, lines)):
        raise ToolkitError(f"{path} holds parse trees or JSON: '{lines[0][:40]}'. Write one sentence on each line.")
    if len(lines) < 2 or not all(map(_LEADING_LABEL.match, lines)):
        return lines
    notify(f"Each line of {path} begins with a label, which is left out.")
    return [_LEADING_LABEL.sub("", line, count=1) for line in lines]

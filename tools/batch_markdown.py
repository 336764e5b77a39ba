"""Converts a PDF with real granite-docling, and counts how many of its text layer's words the Markdown holds.

python tools/batch_markdown.py FILE.pdf FOLDER [PAGES]

It needs docling-core. A page takes about 80 CPU-seconds. What is in FOLDER from before is resumed.
"""

import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import pypdfium2

from vergence import Batch, Options

MODEL, PROMPT = "ibm-granite/granite-docling-258M", "Convert this page to docling."


def words(text: str) -> Counter[str]:
    """Runs of letters and digits. PDFium marks a hyphen that ends a line with U+FFFE."""
    return Counter(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).replace("\ufffe", "").casefold()))


def main(pdf: Path, folder: Path, pages: str | None) -> bool:
    outputs = {"out": folder / "records.jsonl", "markdown": folder}
    records = list(Batch(Options(model=MODEL), pdf, prompt=PROMPT, pages=pages, max_tokens=4096, **outputs))
    document = pypdfium2.PdfDocument(pdf)
    layer = words(" ".join(document[record.page - 1].get_textpage().get_text_range() for record in records))
    missing = layer - words((folder / f"{pdf.stem}.md").read_text())
    share = 1 - missing.total() / layer.total()
    print(f"The Markdown holds {share:.1%} of the {layer.total():,} words on {len(records)} pages.")
    print("It lacks:", *missing.elements())
    return share >= 0.9


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] if sys.argv[3:] else None) else 1)

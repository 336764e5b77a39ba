"""The child process in which PDFium runs. It is started as a script, and imports nothing of Vergence.

Each request is a JSON object, and so is each answer. A file's bytes, or a page's pixels, follow as a second message.
"""

import json
import os
import resource
import signal
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

_WHITE = (255, 255, 255, 255)


def open_document(content: str | bytes) -> pdfium.PdfDocument:
    document = pdfium.PdfDocument(content)
    document.init_forms()  # or what was typed into a form would not show
    if document.formenv:
        raw.FPDF_RemoveFormFieldHighlight(document.formenv)
    return document


def render(document: pdfium.PdfDocument, index: int, width: int, height: int) -> Any:
    """Rows of blue, green, red and a spare byte. The page fills them, whatever its own shape."""
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx)
    bitmap.fill_rect(_WHITE, 0, 0, width, height)
    with closing(document[index]) as page:
        drawing = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT)
        raw.FPDF_RenderPageBitmap(*drawing)
        if document.formenv:
            raw.FPDF_FFLDraw(document.formenv, *drawing)
    return bitmap.buffer


def text_layer(document: pdfium.PdfDocument, index: int, most_characters: int) -> str:
    with closing(document[index]) as page, closing(page.get_textpage()) as layer:
        return layer.get_text_range(0, min(layer.count_chars(), most_characters))


def serve(parent: Connection) -> None:
    document: Any = None
    while True:
        request, pixels = json.loads(parent.recv_bytes()), None
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])  # ends this process, even if its parent is gone
        answer: dict[str, Any] = {}
        try:
            if "path" in request:
                if document is not None:
                    document.close()
                document = None
                document = open_document(request["path"] or parent.recv_bytes())
            if "size" in request:
                pixels = render(document, request["index"], *request["size"])
            elif "characters" in request:
                answer["text"] = text_layer(document, request["index"], request["characters"])
            elif "index" in request:
                answer["points"] = document.get_page_size(request["index"])
            else:
                answer = {"pages": len(document), "intact": raw.FPDF_DocumentHasValidCrossReferenceTable(document)}
        except pdfium.PdfiumError as error:
            causes = {raw.FPDF_ERR_PASSWORD: "password", raw.FPDF_ERR_SECURITY: "security"}
            answer = {"fault": causes.get(getattr(error, "err_code", None), "damage")}
        parent.send_bytes(json.dumps(answer).encode())
        if pixels is not None:
            parent.send_bytes(pixels)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)

"""PDFs written byte by byte, so that what each page shows is known without a renderer."""

import zlib

RED_CORNER = b"1 0 0 rg 0 42 28 14 re f"  # the top left of a page of 84 by 56 points


def stream(data, entries=b""):
    data = zlib.compress(data)
    return b"<< %b /Filter /FlateDecode /Length %d >> stream\n%b\nendstream" % (entries, len(data), data)


def pdf(*contents, size=(84, 56), page=b"", catalog=b"", trailer=b"", objects=()):
    """A page for each content stream. The further `objects` are numbered from 3."""
    first = 3 + len(objects)
    kids = b" ".join(b"%d 0 R" % (first + 2 * index) for index in range(len(contents)))
    bodies = [
        b"<< /Type /Catalog /Pages 2 0 R %b >>" % catalog,
        b"<< /Type /Pages /Kids [%b] /Count %d /MediaBox [0 0 %d %d] >>" % (kids, len(contents), *size),
        *objects,
    ]
    for content in contents:
        bodies += [b"<< /Type /Page /Parent 2 0 R /Contents %d 0 R %b >>" % (len(bodies) + 2, page), stream(content)]
    file, table = b"%PDF-1.7\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(bodies) + 1)
    for number, body in enumerate(bodies, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    ending = b"trailer\n<< /Size %d /Root 1 0 R %b >>\nstartxref\n%d\n%%%%EOF\n" % (len(bodies) + 1, trailer, len(file))
    return file + table + ending


def greys(*levels):
    """Each page is filled with one level of grey, from 0 to 255."""
    return pdf(*(b"%f g 0 0 84 56 re f" % (level / 255) for level in levels))


def locked():
    keys = b"/O <%b> /U <%b>" % (b"ab" * 32, b"cd" * 32)
    return pdf(
        b"", trailer=b"/Encrypt 3 0 R /ID [<01> <01>]", objects=[b"<< /Filter /Standard /V 1 /R 2 /P -4 %b >>" % keys]
    )


def scan(picture):
    """A page of 84 by 56 points that one RGB picture fills."""
    entries = b"/Subtype /Image /Width %d /Height %d /ColorSpace /DeviceRGB /BitsPerComponent 8" % picture.size
    resources = b"/Resources << /XObject << /I 3 0 R >> >>"
    return pdf(b"84 0 0 56 0 0 cm /I Do", page=resources, objects=[stream(picture.tobytes(), entries)])


def slow():
    """It takes minutes to draw, and little memory."""
    blending = b"/Resources << /ExtGState << /G << /ca 0.5 /BM /Hue >> >> >>"
    return pdf(b"/G gs " + b"0 0 m 900 9 l 9 900 l f " * 30_000, size=(900, 900), page=blending)


def swelling(levels=12):
    """Each form draws the next ten times: a few kilobytes that unfold without end."""
    form = b"/Subtype /Form /BBox [0 0 9 9] /Resources << /XObject << /F %d 0 R >> >>"
    forms = [stream(b"/F Do " * 10, form % (4 + level)) for level in range(levels)]
    last = stream(b"0 0 1 1 re f " * 1000, b"/Subtype /Form /BBox [0 0 9 9]")
    return pdf(b"/F Do", page=b"/Resources << /XObject << /F 3 0 R >> >>", objects=[*forms, last])

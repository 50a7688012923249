"""Six page designs, and the blocks they share. Blocks of varying height return the next free baseline."""

from invoices.content import Invoice, Row
from invoices.page import INK, PAPER, Page

LINE = 21


def pairs(page: Page, rows: list[Row], left: int, right: int, y: int, size: int = 15) -> int:
    """Labels on the left, values on the right."""
    for label, value in rows:
        page.text(left, y, label)
        page.text(right, y, value, size, align="r", room=right - left - 10 - page.measure(label))
        y += LINE
    return y


def stacked(page: Page, row: Row, x: int, y: int, room: int) -> int:
    """A label above its value."""
    page.text(x, y, row[0], colour=page.accent)
    page.text(x, y + 19, row[1], 15, room=room)
    return y + 46


def table(page: Page, invoice: Invoice, y: int, *, filled: bool = False, grid: bool = False) -> int:
    left, right, top = page.left, page.right, y - 16
    columns = (left + 5, right - 180, right - 96, right - 5)
    if filled:
        page.draw.rectangle((left, top, right, y + 6), page.accent)
    page.rule(left, right, y + 6)
    for index, cells in enumerate([invoice.item_header, *invoice.items]):
        if filled and index > 0 and index % 2 == 0:
            page.draw.rectangle((left, y - 15, right, y + 5), page.tint)
        colour = INK if index > 0 else PAPER if filled else page.accent
        for x, align, cell in zip(columns, "lrrr", cells, strict=True):
            page.text(x, y, cell, align=align, bold=index == 0, colour=colour)
        y += LINE if index > 0 else LINE + 2
    page.rule(left, right, y - 14)
    if grid:
        page.rule(left, right, top)
        for x in (left, columns[1] - 40, columns[1] + 6, columns[2] + 5, right):
            page.draw.line((x, top, x, y - 14), page.accent)
    return y + 8


def totals(page: Page, invoice: Invoice, left: int, y: int, *, filled: bool = False) -> None:
    y = pairs(page, invoice.sums, left + 5, page.right - 5, y, 13) + 8
    if filled:
        page.draw.rectangle((left, y - 20, page.right, y + 9), page.accent)
    else:
        page.rule(left, page.right, y - 20, 2)
    colour = PAPER if filled else INK
    label, value = invoice.total
    page.text(left + 5, y, label, 14, colour=colour)
    page.text(page.right - 5, y, value, 18, align="r", bold=True, colour=colour, room=page.right - left - 115)


def banner(page: Page, invoice: Invoice) -> None:
    """The vendor in white on a coloured band, above a striped table."""
    page.draw.rectangle((0, 0, page.width, 76), page.accent)
    page.text(page.left, 38, invoice.vendor, 23, bold=True, colour=PAPER)
    page.text(page.left, 61, invoice.address, colour=PAPER)
    page.text(page.left, 110, invoice.title, 19, bold=True, colour=page.accent, room=160)
    stacked(page, invoice.customer, page.left, 142, 160)
    pairs(page, invoice.details, page.right - 232, page.right, 108)
    y = table(page, invoice, 218, filled=True)
    totals(page, invoice, page.right - 260, y)
    page.text(page.left, page.height - 24, invoice.note)


def sidebar(page: Page, invoice: Invoice) -> None:
    """The details run down a tinted column."""
    page.draw.rectangle((0, 0, 156, page.height), page.tint)
    page.text(14, 104, invoice.title, 17, bold=True, colour=page.accent, room=134)
    y = 144
    for row in invoice.details:
        y = stacked(page, row, 14, y, 138) + 8
    left = 166
    page.text(left, 44, invoice.vendor, 21, bold=True, room=page.right - left)
    page.text(left, 67, invoice.address)
    stacked(page, invoice.customer, left, 118, 240)
    y = pairs(page, itemised(invoice), left + 5, page.right - 5, 190, 13)
    page.rule(left, page.right, 170)
    page.rule(left, page.right, y - 10)
    totals(page, invoice, left, y + 14, filled=True)
    page.text(left, page.height - 24, invoice.note)


def receipt(page: Page, invoice: Invoice) -> None:
    """One narrow, centred column between dashed rules, as from a till."""
    left, right = page.left + 36, page.right - 36
    page.text(page.centre, 40, invoice.vendor, 21, align="m", bold=True)
    page.text(page.centre, 62, invoice.address, align="m")
    page.text(page.centre, 90, f"* {invoice.title} *", 16, align="m")
    y = 90
    for rows, size in (([*invoice.details, invoice.customer], 15), (itemised(invoice), 13), (invoice.sums, 13)):
        for x in range(left, right, 10):
            page.draw.line((x, y + 12, x + 5, y + 12), INK)
        y = pairs(page, rows, left, right, y + 33, size) - LINE
    page.text(left, y + 30, invoice.total[0], 17, bold=True)
    page.text(right, y + 30, invoice.total[1], 19, align="r", bold=True, room=180)
    page.text(page.centre, y + 66, invoice.note, align="m")


def form(page: Page, invoice: Invoice) -> None:
    """Every field in a ruled box, with the customer level with the vendor."""
    page.text(page.centre, 40, invoice.title, 22, align="m", bold=True, colour=page.accent)
    split = page.left + 236
    boxes = [(("From", invoice.vendor), page.left, split, 56), (invoice.customer, split, page.right, 56)]
    for index, row in enumerate(invoice.details):
        left, right = (split, page.right) if index % 2 else (page.left, split)
        boxes.append((row, left, right, 104 + 48 * (index // 2)))
    for row, left, right, top in boxes:
        page.draw.rectangle((left, top, right, top + 48), outline=page.accent)
        stacked(page, row, left + 6, top + 19, right - left - 12)
    y = table(page, invoice, boxes[-1][3] + 82, grid=True)
    totals(page, invoice, page.right - 260, y)
    page.text(page.left, page.height - 24, invoice.note)


def statement(page: Page, invoice: Invoice) -> None:
    """The total comes first, on a card, and the subtotal and tax last."""
    page.draw.ellipse((page.left, 22, page.left + 42, 64), page.accent)
    page.text(page.left + 21, 51, invoice.vendor[0], 22, align="m", bold=True, colour=PAPER)
    page.text(page.left + 54, 42, invoice.vendor, 21, bold=True, room=page.right - page.left - 54)
    page.text(page.left + 54, 63, invoice.address)
    page.draw.rounded_rectangle((page.left, 80, page.right, 146), 10, page.tint)
    page.text(page.left + 14, 103, invoice.total[0], 14)
    page.text(page.left + 14, 133, invoice.total[1], 25, bold=True, colour=page.accent)
    page.text(page.right - 14, 103, invoice.title, 14, align="r", bold=True)
    y = pairs(page, [*invoice.details, invoice.customer], page.left + 5, page.right - 90, 174)
    y = table(page, invoice, y + 14)
    pairs(page, invoice.sums, page.centre, page.right - 5, y, 13)


def letter(page: Page, invoice: Invoice) -> None:
    """The customer at the top, where a vendor usually is, and the vendor in the footer."""
    page.text(page.right, 50, invoice.title, 28, align="r", colour=page.accent, room=210)
    page.rule(page.left, page.right, 66, 3)
    stacked(page, invoice.customer, page.left, 32, 170)
    pairs(page, invoice.details, page.left, page.left + 270, 94)
    y = table(page, invoice, 198)
    totals(page, invoice, page.right - 260, y, filled=True)
    page.rule(page.left, page.right, page.height - 72)
    page.text(page.centre, page.height - 45, invoice.vendor, 20, align="m", bold=True, colour=page.accent)
    page.text(page.centre, page.height - 23, invoice.address, align="m")


def itemised(invoice: Invoice) -> list[Row]:
    """The items in two columns, for designs too narrow for a table."""
    return [(f"{quantity} x {item}", amount) for item, quantity, _, amount in invoice.items]


LAYOUTS = (banner, sidebar, receipt, form, statement, letter)

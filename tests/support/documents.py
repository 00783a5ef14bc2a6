"""PDF and Word files, with the parts that readers tend to lose."""

import io
import zipfile

import pypdf
from pypdf.generic import (
    ArrayObject,
    DecodedStreamObject,
    DictionaryObject,
    NameObject,
    NumberObject,
    PdfObject,
    TextStringObject,
)

from tests.support.cards import picture

NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006" '
    'xmlns:wp="http://schemas.openxmlformats.org/drawingml/2006/wordprocessingDrawing" '
    'xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main" '
    'xmlns:wps="http://schemas.microsoft.com/office/word/2010/wordprocessingShape" '
    'xmlns:v="urn:schemas-microsoft-com:vml"'
)
RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PART_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml"


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text, properties="", more=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{run(text)}{more}</w:p>"


def item(text, numbering, depth=0):
    return paragraph(text, f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{numbering}"/></w:numPr>')


def level(depth, form, label):
    values = f'<w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{label}"/>'
    return f'<w:lvl w:ilvl="{depth}">{values}</w:lvl>'


def table(*rows):
    cells = ("".join(f"<w:tc>{cell}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


def text_box(text):
    """Word writes it twice, the second time for older programs."""
    content = f"<w:txbxContent>{paragraph(text)}</w:txbxContent>"
    shape = f"<a:graphic><a:graphicData><wps:wsp><wps:txbx>{content}</wps:txbx></wps:wsp></a:graphicData></a:graphic>"
    return (
        f'<w:r><mc:AlternateContent><mc:Choice Requires="wps"><w:drawing><wp:anchor>{shape}</wp:anchor></w:drawing>'
        f"</mc:Choice><mc:Fallback><w:pict><v:shape><v:textbox>{content}</v:textbox></v:shape></w:pict></mc:Fallback>"
        "</mc:AlternateContent></w:r>"
    )


def form_field(definition, result=""):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{definition}</w:ffData></w:fldChar></w:r>'
    separate, end = (f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("separate", "end"))
    return f"{begin}<w:r><w:instrText>FORMTEXT</w:instrText></w:r>{result and separate + result}{end}"


PARTS = {
    "header": ("hdr", paragraph("Confidential draft")),
    "footer": ("ftr", paragraph("Reference 77-B")),
    "footnotes": ("footnotes", f'<w:footnote w:id="2">{paragraph("Without tax.")}</w:footnote>'),
    "endnotes": ("endnotes", f'<w:endnote w:id="2">{paragraph("See the annex.")}</w:endnote>'),
    "comments": ("comments", f'<w:comment w:id="0" w:author="A">{paragraph("Is this agreed?")}</w:comment>'),
    "styles": (
        "styles",
        '<w:style w:type="paragraph" w:styleId="Step"><w:name w:val="Step"/>'
        '<w:pPr><w:numPr><w:numId w:val="3"/></w:numPr></w:pPr></w:style>',
    ),
    "numbering": (
        "numbering",
        f'<w:abstractNum w:abstractNumId="0">{level(0, "decimal", "%1.")}{level(1, "decimal", "%1.%2")}'
        f"{level(2, 'lowerLetter', '(%3)')}</w:abstractNum>"
        f'<w:abstractNum w:abstractNumId="1">{level(0, "upperRoman", "Article %1")}</w:abstractNum>'
        f'<w:abstractNum w:abstractNumId="2">{level(0, "decimal", "%1.")}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num><w:num w:numId="2"><w:abstractNumId w:val="1"/></w:num>'
        '<w:num w:numId="3"><w:abstractNumId w:val="2"/></w:num><w:num w:numId="4"><w:abstractNumId w:val="2"/>'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>',
    ),
}
CHANGES = (
    '<w:del w:id="1" w:author="A"><w:r><w:delText>sixty</w:delText></w:r></w:del>'
    f'<w:moveFrom w:id="3" w:author="A">{run("moved away")}</w:moveFrom>'
    f'<w:ins w:id="2" w:author="A">{run("thirty")}</w:ins>{run(" days")}'
)
CONTRACT = [
    item("Terms", 2),
    item("Goods", 1),
    item("Payment", 1),
    item("Price", 1, 1),
    paragraph("It is 5_000 * 2 &lt; x", more='<w:r><w:footnoteReference w:id="2"/></w:r>'),
    item("Delay", 1, 1),
    item("Interest", 1, 2),
    paragraph("Pay within ", more=CHANGES),
    paragraph("Sign", '<w:pStyle w:val="Step"/>'),
    paragraph("Send", '<w:pStyle w:val="Step"/>'),
    paragraph("Beside", more=text_box("In a box")),
    item("File", 4),
    table([paragraph("Part"), paragraph("Count")], [paragraph("Bolt") + paragraph("M8"), paragraph("12")]),
    f"<w:sdt><w:sdtContent>{paragraph('Filled in')}</w:sdtContent></w:sdt>",
    paragraph("End", more='<w:r><w:endnoteReference w:id="2"/></w:r><w:r><w:commentReference w:id="0"/></w:r>'),
]


def word_file(blocks=CONTRACT, **parts):
    parts = PARTS | parts
    margins = "".join(f'<w:{name}Reference w:type="default" r:id="{name}"/>' for name in ("header", "footer"))
    body = f"<w:body>{''.join(blocks)}<w:sectPr>{margins}</w:sectPr></w:body>"
    types = {name: name for name in parts} | {"document": "document.main"}
    overrides = (f'<Override PartName="/word/{n}.xml" ContentType="{PART_TYPE}.{t}+xml"/>' for n, t in types.items())
    return archive(
        {
            "[Content_Types].xml": '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">'
            '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
            f"{''.join(overrides)}</Types>",
            "_rels/.rels": relations({"officeDocument": "word/document.xml"}),
            "word/_rels/document.xml.rels": relations({name: f"{name}.xml" for name in parts}),
        }
        | {
            f"word/{name}.xml": f"<w:{tag} {NAMESPACES}>{content}</w:{tag}>"
            for name, (tag, content) in (parts | {"document": ("document", body)}).items()
        }
    )


def relations(targets):
    each = (f'<Relationship Id="{kind}" Type="{RELATION}/{kind}" Target="{path}"/>' for kind, path in targets.items())
    space = "http://schemas.openxmlformats.org/package/2006/relationships"
    return f'<Relationships xmlns="{space}">{"".join(each)}</Relationships>'


def archive(members):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return output.getvalue()


def pdf_value(value):
    if isinstance(value, PdfObject):
        return value
    if isinstance(value, dict):
        return DictionaryObject({NameObject(f"/{key}"): pdf_value(item) for key, item in value.items()})
    if isinstance(value, list):
        return ArrayObject(map(pdf_value, value))
    if isinstance(value, int):
        return NumberObject(value)
    return NameObject(value) if value.startswith("/") else TextStringObject(value)


def pdf_stream(data):
    stream = DecodedStreamObject()
    stream.set_data(data)
    return stream


def pdf_writer(pages):
    """Each page is a text, None for a scan, or a text in a tuple for a scan with that stamped on it."""
    writer = pypdf.PdfWriter()
    for text in pages:
        scan = pypdf.PdfReader(io.BytesIO(picture("PDF"))).pages[0]
        if text is None:
            writer.add_page(scan)
            continue
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = pdf_value({"Font": {"F": {"Subtype": "/Type1", "BaseFont": "/Helvetica"}}})
        page.replace_contents(pdf_stream(f"BT /F 12 Tf ({''.join(text)}) Tj ET".encode()))
        if isinstance(text, tuple):
            page.merge_page(scan)
    return writer


def saved(writer):
    output = io.BytesIO()
    writer.write(output)
    return output.getvalue()


def pdf(*pages, password=None, xfa=None):
    writer = pdf_writer(pages)
    if xfa:
        form = {"Fields": [], "XFA": ["datasets", writer._add_object(pdf_stream(xfa))]}
        writer.root_object[NameObject("/AcroForm")] = pdf_value(form)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    return saved(writer)


def pdf_form():
    writer = pdf_writer(["Application", "Two"])
    home = writer._add_object(pdf_value({"T": "home", "FT": "/Tx"}))
    size = writer._add_object(pdf_value({"T": "size", "FT": "/Btn", "V": "/1", "Opt": ["Small", "Large"]}))
    annotations = [
        {"T": "f1", "TU": "Your name", "FT": "/Tx", "V": "Zoë"},
        {"T": "city", "Parent": home, "V": writer._add_object(TextStringObject("Bergen"))},
        {"T": "unanswered", "FT": "/Tx"},
        {"T": "pin", "FT": "/Tx", "Ff": 1 << 13, "V": "1234"},
        {"T": "print", "FT": "/Btn", "Ff": 1 << 16},
        {"T": "agrees", "FT": "/Btn", "V": "/Yes"},
        {"T": "smokes", "FT": "/Btn", "V": "/Off"},
        {"Parent": size},
        {"Parent": size},
        {"T": "country", "FT": "/Ch", "V": "NO", "Opt": [["SE", "Sweden"], ["NO", "Norway"]]},
        {"T": "days", "FT": "/Ch", "V": ["Monday", "Friday"], "Opt": ["Monday", "Friday"]},
        {"Subtype": "/FreeText", "Contents": "4 May"},
        {"Subtype": "/Text", "Contents": "Is this right?"},
    ]
    marks = [writer._add_object(pdf_value({"Subtype": "/Widget"} | each)) for each in annotations]
    writer.pages[0][NameObject("/Annots")] = ArrayObject(marks)
    writer.root_object[NameObject("/AcroForm")] = pdf_value({"Fields": marks[:1]})
    return saved(writer)

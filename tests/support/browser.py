"""Headless Chromium helpers for checking a page at desktop width, at phone width and in print."""

import io
import shutil
import unicodedata
from contextlib import contextmanager

import pypdf
import pytest
from playwright.sync_api import sync_playwright

DESKTOP_VIEWPORT = {"width": 1280, "height": 900}
PHONE_VIEWPORT = {"width": 375, "height": 740}
# Content width in CSS pixels, excluding the 14 mm page margins.
PAPER_WIDTHS = {"A4": 688, "Letter": 710}
FIND_OVERFLOW_SCRIPT = """() => [...document.querySelectorAll('table, img, p, li')]
    .filter(element => element.getBoundingClientRect().right > innerWidth + 1)
    .map(element => element.outerHTML.slice(0, 200))"""


@contextmanager
def open_browser_page():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser.new_page(viewport=DESKTOP_VIEWPORT)
        browser.close()


def extract_pdf_text(page, paper_format):
    """Return the text of the page's PDF without whitespace, since line breaks vary with the layout."""
    pdf = pypdf.PdfReader(io.BytesIO(page.pdf(format=paper_format)))
    text = "".join(pdf_page.extract_text() for pdf_page in pdf.pages)
    return remove_whitespace(text)


def remove_whitespace(text):
    """Remove all whitespace and expand ligatures."""
    return "".join(unicodedata.normalize("NFKC", text).split())

"""An offline check of the built book's links. It needs no browser."""

from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup


@pytest.fixture(scope="module")
def documents(site_directory):
    paths = [*site_directory.glob("book/*.html"), *site_directory.glob("notebooks/*.html")]
    assert paths, f"{site_directory} has no pages: run `make book`"
    return {path: BeautifulSoup(path.read_text("utf-8"), "html.parser") for path in paths}


def test_every_local_link_has_a_file_and_an_anchor(documents):
    anchors = {
        path: {element["id"] for element in document.find_all(id=True)}
        for path, document in documents.items()
    }
    broken = []
    for path, document in documents.items():
        for href in {link["href"] for link in document.find_all("a", href=True)}:
            url = urlsplit(href)
            if url.scheme:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            has_anchor = (
                not url.fragment or target not in anchors or url.fragment in anchors[target]
            )
            if not (target.is_file() and has_anchor):
                broken.append((path.name, href))
    assert broken == []


def test_every_claim_links_to_its_evidence_and_back(documents, site_directory):
    claims = documents[site_directory / "book" / "claims.html"].select(".claim")
    assert claims
    for claim in claims:
        url = urlsplit(claim.select_one(".claim-links a")["href"])
        notebook = documents[(site_directory / "book" / url.path).resolve()]
        assert notebook.find("figure", id=url.fragment), claim["id"]
        assert notebook.find("a", href=f"../book/claims.html#{claim['id']}"), claim["id"]

"""Reads the page of links by which an HTTP server lists a folder."""

from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from loadbay.config.urls import split_url, url_under


class FolderPage(HTMLParser):
    def __init__(self, url: str, html: str) -> None:
        """`url` is the folder's, with a slash at the end of its path."""
        super().__init__()
        self._url, self._text = url, ""
        self.links: dict[str, str] = {}
        """By relative path, the URLs of what the folder holds. A folder's path ends with a slash."""
        self.feed(html)
        self.close()

    @property
    def is_listing(self) -> bool:
        """An empty folder's page is blank or names the folder. A notice of an outage is neither."""
        name = unquote(split_url(self._url)[1]).rstrip("/").rpartition("/")[2]
        return bool(self.links) or name in self._text or not any(map(str.isalnum, self._text))

    def handle_data(self, data: str) -> None:
        self._text += data

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag != "a" or not (href := dict(attrs).get("href")):
            return
        folder, link = urlsplit(self._url), urlsplit(urljoin(self._url, href.strip()))
        path, inside = unquote(link.path), unquote(folder.path)
        if link.hostname != folder.hostname or not path.startswith(inside) or path == inside:
            return
        name = path.removeprefix(inside)
        if not link.query:
            self.links[name] = url_under(self._url, name)
        else:  # It has a signature of its own, which stands in for the folder's token.
            self.links.setdefault(name, f"{split_url(self._url)[0]}{link.path}?{link.query}")

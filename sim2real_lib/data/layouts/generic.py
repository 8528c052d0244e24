"""The sources that a data file names, and otherwise `synthetic/` and `real/`."""

from pathlib import Path

from sim2real_lib.data.domains import Domain, read_domain
from sim2real_lib.data.layouts.base import DOMAINS, DatasetLayout
from sim2real_lib.data.sources import DataFile, find_entry, scan_source
from sim2real_lib.streams import scan_directory


class GenericLayout(DatasetLayout):
    name = "generic"
    description = "synthetic/ and real/"

    def matches_directory(self, root: Path) -> bool:
        return any(find_entry(root, domain) for domain in DOMAINS)

    def find_domains(self, root: Path, data_file: DataFile) -> list[Domain]:
        trees = [
            scan_source(patterns, root, data_file.frames)
            if (patterns := getattr(data_file, domain))
            else scan_directory(find_entry(root, domain) or root / domain, data_file.frames)
            for domain in DOMAINS
        ]
        return [read_domain(tree) for tree in trees]

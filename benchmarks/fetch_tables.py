"""Fetches the published tables of runs from their authors, so that the prior can be derived again.

    python benchmarks/fetch_tables.py OUT [--mirror URL] [--only NAME]
    FORETRAIN_REFERENCE_DATA=OUT python benchmarks/derive_prior.py

Files come from GitHub, at the commits in published_tables.toml. A table is written only if its
values have the checksum given there, and one that OUT already holds is not fetched again. The
tables that cannot be rebuilt are listed at the end.
"""

import argparse
import hashlib
import shutil
import sys
import tomllib
import urllib.parse
from pathlib import Path

import pandas as pd
import pooch
import published_tables

from foretrain.io import InputError, paths, terminal

MANIFEST = Path(__file__).with_name("published_tables.toml")
GITHUB = "https://raw.githubusercontent.com"
# What a converter raises on a file that is not in the expected format.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, StopIteration)


def with_flops(table):
    return table if "flops" in table else table.assign(flops=6.0 * table.params * table.tokens)


def checksum(table):
    """The SHA-256 of a table's values, whatever the order of its rows and columns.

    Numbers count to seven digits, which is all that the prior's own copies of some tables have.
    """
    table = with_flops(table).sort_index(axis="columns")
    rows = [
        ",".join(value if isinstance(value, str) else f"{value:.7g}" for value in row)
        for row in table.itertuples(index=False)
    ]
    return hashlib.sha256("\n".join([",".join(table), *sorted(rows)]).encode()).hexdigest()


def is_intact(path, expected):
    try:
        return checksum(pd.read_csv(path)) == expected
    except (OSError, *MALFORMED):
        return False


def convert(name, source, mirror, downloads):
    """The source's tables, not yet checked."""
    address = f"{mirror.rstrip('/')}/{source['repository']}/{source['commit']}"

    def fetch(file):
        known_hash, local = source.get("files", {}).get(file), downloads / file
        try:
            return Path(pooch.retrieve(f"{address}/{file}", known_hash, local.name, local.parent))
        except OSError as error:
            raise InputError(f"Cannot fetch {address}/{file}: {error}") from error

    try:
        return getattr(published_tables, name)(fetch)
    except InputError:
        raise  # What has arrived is kept, so that another run resumes.
    except MALFORMED as error:
        shutil.rmtree(downloads, ignore_errors=True)
        raise InputError(f"The files at {address} are not those expected: {error!r}") from error


def rebuild(name, source, out, mirror):
    """Writes those of a source's tables that `out` lacks, and returns the reasons for any left."""
    lacking = {
        table: expected
        for table, expected in source["tables"].items()
        if not is_intact(out / f"{table}.csv", expected)
    }
    if not lacking:
        return {}
    downloads, failures = out / ".downloads" / name, {}
    try:
        tables = convert(name, source, mirror, downloads)
    except InputError as error:
        return dict.fromkeys(lacking, str(error))
    shutil.rmtree(downloads)  # Kept, a bad download would spoil every later run.
    for table, expected in lacking.items():
        try:
            runs = with_flops(tables[table]).sort_values("flops", kind="stable")
            found = checksum(runs)
        except MALFORMED as error:
            found = f"unknown ({error!r})"
        if found == expected:
            (out / table).parent.mkdir(parents=True, exist_ok=True)
            paths.write_text(out / f"{table}.csv", runs.to_csv(index=False))
        else:
            failures[table] = f"Its checksum is {found}, not {expected}."
    return failures


def main(arguments=None):
    manifest = tomllib.loads(MANIFEST.read_text(encoding="utf-8"))
    sources = manifest["sources"]
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--mirror", default=GITHUB, metavar="URL", help=f"stands in for {GITHUB}")
    only = f"fetch this source alone; may be repeated. One of {', '.join(sources)}"
    parser.add_argument("--only", action="append", choices=sources, metavar="NAME", help=only)
    options = parser.parse_args(arguments)
    if urllib.parse.urlsplit(options.mirror).scheme not in ("http", "https"):
        parser.error(f"--mirror is {options.mirror}. Give an address that starts with https://.")
    try:
        out = Path(paths.writable_folder(options.out))
    except InputError as error:
        parser.error(str(error))
    pooch.get_logger().setLevel("WARNING")

    wanted, failures = [], {}
    for name in dict.fromkeys(options.only or sources):
        source = sources[name]
        terminal.say(f"{name}: {source['credit']}. Licence: {source['licence']}.")
        wanted += source["tables"]
        failures |= rebuild(name, source, out, options.mirror)

    lines = [f"{len(wanted) - len(failures)} of {len(wanted)} tables are in {out}."]
    lines += ["Do not redistribute those whose source has no licence."]
    if failures:
        lines += ["", "Failed, and not written:"]
        lines += [f"  {table}: {reason}" for table, reason in failures.items()]
    lines += ["", "Cannot be rebuilt:"]
    for group in manifest["not_rebuilt"]:
        lines += [f"  {', '.join(group['tables'])}", f"    {group['reason']}"]
    terminal.print_text("\n".join(lines))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

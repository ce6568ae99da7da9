"""Do one job with rattler, in a process of its own.

Usage: python -P conda_child.py, with a request as JSON on standard input.

rattler answers from threads that nobody can join or stop, and one that enters Python while it
shuts down aborts the process. So they run here, where Python is never shut down. This file runs
several times for each build, so it imports nothing of ours.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

Package = dict[str, Any]
"""A record of the channel's `repodata.json`, with its `fn` and `url`."""


def _gateway(listings: str, headers: dict[str, str]) -> rattler.Gateway:
    return rattler.Gateway(Path(listings), client=rattler.Client.default_client(headers=headers))


def _package_cache(folder: str) -> rattler.PackageCache:
    layer = rattler.PackageCacheLayer(Path(folder))
    return rattler.PackageCache.from_layers(
        [layer.with_validation_mode(rattler.ValidationMode.full())]
    )


def _package(record: rattler.RepoDataRecord) -> Package:
    return {**json.loads(record.to_json()), "fn": record.file_name, "url": record.url}


def _record(package: Package) -> rattler.RepoDataRecord:
    record = rattler.PackageRecord(
        package["name"],
        package["version"],
        rattler.BuildString.new_unchecked(package["build"]),
        package["build_number"],
        package["subdir"],
        noarch=package.get("noarch"),
        depends=package.get("depends"),
        sha256=bytes.fromhex(package.get("sha256", "")) or None,
        md5=bytes.fromhex(package.get("md5", "")) or None,
        size=package.get("size"),
    )
    channel = rattler.Channel("conda-forge").base_url
    return rattler.RepoDataRecord(record, package["fn"], package["url"], channel)


async def search(name: str, channel: str, listings: str, headers: dict[str, str]) -> list[Package]:
    gateway = _gateway(listings, headers)
    found = await gateway.query([channel], [rattler.Subdir.current()], [name], False)
    return [_package(record) for records in found for record in records]


async def solve(spec: str, channel: str, listings: str, headers: dict[str, str]) -> list[Package]:
    gateway, machine = _gateway(listings, headers), rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], [spec], gateway, virtual_packages=machine)
    return [_package(record) for record in records]


async def lacking(packages: list[Package], cache: str) -> list[Package]:
    index = await _package_cache(cache).index()
    return [package for package in packages if not index.contains_record(_record(package))]


async def install(packages: list[Package], cache: str, folder: str, final_place: str) -> None:
    await rattler.install(
        [_record(package) for package in packages],
        Path(folder),
        execute_link_scripts=False,
        show_progress=False,
        client=rattler.Client.default_client(),
        alternative_target_prefix=Path(final_place),
        package_cache=_package_cache(cache),
    )


async def _answer(job: str, arguments: dict[str, Any]) -> NoReturn:
    jobs: dict[str, Any] = {each.__name__: each for each in (search, solve, lacking, install)}
    try:
        answer = {"result": await jobs[job](**arguments)}
    except (GatewayError, InstallerError, SolverError) as error:
        answer = {"error": type(error).__name__, "message": str(error)}
    print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_answer(**json.load(sys.stdin)))

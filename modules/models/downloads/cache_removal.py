"""Works out which of the Hugging Face cache's files go with one model, and which the others still need.

`huggingface_hub.scan_cache_dir` does not make the plan: it would follow a link out of the cache and delete its target,
and it leaves out a repository in which a single link is broken. The library does carry the plan out.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, constants

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.hub_cache import CachedFile, CachedRepo, files_in
from modules.models.downloads.names import is_projector_name
from modules.models.downloads.selection import all_shards, gguf_models
from modules.models.inspection.files import is_weights_name


@dataclass(frozen=True)
class CacheRemoval:
    repo_id: str
    strategy: DeleteCacheStrategy
    num_files: int
    shared_bytes: int  # Bytes of the model's files that stay, since others share them.

    @property
    def paths(self) -> tuple[Path, ...]:
        plan = self.strategy
        return tuple(sorted({*plan.files, *plan.blobs, *plan.refs, *plan.snapshots, *plan.repos}))


def plan_removal(name: str, model: Path) -> CacheRemoval:
    """`model` is the cached folder or GGUF file that the listed `name` finds."""
    cache = Path(constants.HF_HUB_CACHE).absolute()
    folder_name, _, commit, *inner = model.relative_to(cache).parts
    repo = CachedRepo.in_folder(folder_name)
    refs = repo.refs()
    held = {each: {repo.snapshot(each) / file for file in files_in(repo.snapshot(each))} for each in repo.commits()}
    detached = [each for each in held if each not in refs.values()]  # Usually earlier commits of main.
    gone_refs: set[str] = set()
    if gguf := CachedFile.at(model):
        links = {link for each in {commit, *detached} for link in _gguf_links(repo.snapshot(each), held[each], gguf)}
    elif list(refs.values()).count(commit) > 1:  # Another listed name means the very same files.
        links, gone_refs = set(), {name.partition(":")[2] or "main"}
        if "main" in gone_refs and gguf_models(map(str, held[commit])):  # The quantizations are found through main.
            other = next(f"{repo.repo_id}:{ref}" for ref in refs if ref != "main" and refs[ref] == commit)
            message = f"{name} was not deleted, since {other} has the same files. Delete that first."
            raise GramaryeError(ErrorCode.FORBIDDEN, message)
    else:
        weights = _weight_blobs(held[commit])
        copies = [each for each in detached if (own := _weight_blobs(held[each])) and own <= weights]
        folders = {each: repo.snapshot(each).joinpath(*inner) for each in (commit, *copies)}
        links = {link for each in folders for link in held[each] if link.is_relative_to(folders[each])}
        links = {link for link in links if link.suffix.lower() != ".gguf"}

    # What is left of a snapshot without weights, such as a README, goes too.
    emptied = {each for each, files in held.items() if files & links and not any(map(_is_weights, files - links))}
    links = links.union(*(held[each] for each in emptied))
    gone_refs |= {ref for ref, target in refs.items() if target in emptied}
    kept = set().union(*held.values()) - links
    own_blobs = {blob for blob in map(_target, links) if blob.parent == repo.folder / "blobs"}
    blobs = own_blobs - set(map(_target, kept))
    # An interrupted download of another quantization has blobs, but no links yet.
    is_last = emptied == held.keys() and blobs >= set((repo.folder / "blobs").glob("*"))
    records = {repo.folder / "refs" / ref for ref in gone_refs} | set(filter(Path.exists, map(repo.file_list, emptied)))
    _require_inside(name, cache, [*links, *blobs, *records])

    freed = {*_unshared(blobs, cache), *(link for link in links if not link.is_symlink())}
    freed_bytes = sum(map(_size, freed))
    strategy = DeleteCacheStrategy(
        expected_freed_size=freed_bytes,
        blobs=frozenset(() if is_last else filter(os.path.lexists, blobs)),
        refs=frozenset(() if is_last else records),
        repos=frozenset([repo.folder] if is_last else ()),
        snapshots=frozenset(() if is_last else map(repo.snapshot, emptied)),
        files=frozenset(links),
        cache_dir=cache,
    )
    shared = own_blobs - freed if links else set(map(_target, held[commit]))
    return CacheRemoval(repo.repo_id, strategy, len(links), sum(map(_size, shared)))


def _gguf_links(snapshot: Path, held: set[Path], model: CachedFile) -> set[Path]:
    """The model's shards, plus the projectors if it is the last GGUF model in the snapshot."""
    shards = held & {snapshot / shard for shard in all_shards(model.name)}
    if not shards or gguf_models(file.relative_to(snapshot).as_posix() for file in held - shards):
        return shards
    return shards | {file for file in held if is_projector_name(file.name)}


def _is_weights(file: Path) -> bool:
    return is_weights_name(file) or file.suffix.lower() in (".gguf", ".bin", ".onnx", ".pt", ".pth", ".h5", ".msgpack")


def _weight_blobs(links: Collection[Path]) -> set[Path]:
    return {_target(link) for link in links if is_weights_name(link)}


def _target(link: Path) -> Path:
    """Follows one link only, since a blob may itself be a link into the store that all repositories share."""
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def _unshared(blobs: Collection[Path], cache: Path) -> set[Path]:
    """The blobs whose deletion frees space, since no other repository links to their data."""
    linked = {blob for blob in blobs if blob.is_symlink()}
    in_use = {_target(blob) for blob in cache.glob("*--*/blobs/*") if blob not in linked} if linked else set()
    stored = {blob for blob in linked if _target(blob).is_relative_to(cache / "blobs") and _target(blob) not in in_use}
    return (set(blobs) - linked) | stored


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def _require_inside(name: str, cache: Path, paths: Collection[Path]) -> None:
    for folder in {path.parent for path in paths}:
        if folder.resolve() != cache.resolve() / folder.relative_to(cache):
            message = f"{name} was not deleted, since a link leads its files to {folder.resolve()}. Delete them there."
            raise GramaryeError(ErrorCode.FORBIDDEN, message)

"""What `sim2real pairs` prints: where each file of a dataset went, and why."""

from collections.abc import Iterator
from typing import Any

from sim2real_lib.data.label_files import summarize_labels
from sim2real_lib.data.layouts import DOMAINS
from sim2real_lib.data.manifest import Manifest
from sim2real_lib.streams.scan import Stream

MAX_LINE_COUNT = 20  # of each list in the text; the JSON is complete


def build_inventory(manifest: Manifest) -> dict[str, Any]:
    def list_streams(attribute: str) -> list[dict[str, Any]]:
        return [
            describe_stream(name, stream)
            for name, domain in manifest.domains.items()
            for stream in getattr(domain, attribute)
        ]

    def describe_stream(domain: str, stream: Stream) -> dict[str, Any]:
        return {
            "domain": domain,
            "name": manifest.format_paths([stream.root / stream.name])[0],
            "kind": stream.kind,
            "count": len(stream.file_names),
            "reason": stream.reason,
        }

    inventory, domains = manifest.to_dict(), manifest.domains.values()
    accounted = {*manifest.paths, *manifest.unmatched_paths}
    inventory["left_out"] |= {
        "streams": list_streams("excluded_streams"),
        "frames_in_no_split": manifest.format_paths(
            [frame.path for d in domains for frame in d.frames if frame.path not in accounted]
        ),
        "hidden": manifest.format_paths([path for d in domains for path in d.ignored_paths]),
    }
    frames = {
        domain: {
            name: manifest.format_paths([frame.path for frame in getattr(split, domain)])
            for name, split in manifest.splits.items()
        }
        for domain in DOMAINS
    }
    labels = summarize_labels(manifest)
    return inventory | {"streams": list_streams("streams"), "labels": labels, "frames": frames}


def format_inventory(inventory: dict[str, Any]) -> Iterator[str]:
    for split, count in inventory["splits"].items():
        real_count = inventory["real_frames"][split]
        unit = "pairs" if inventory["paired"] else f"synthetic and {real_count} real"
        yield f"{split:5} {count:6} {unit} from {', '.join(inventory['scenes'][split])}"
    left_out, labels = inventory["left_out"], inventory["labels"]
    stream_format = "{name} ({count:,}): {reason}"
    sections = [
        ("taken", [stream_format.format_map(stream) for stream in inventory["streams"]]),
        ("left out", [stream_format.format_map(stream) for stream in left_out["streams"]]),
        ("left out", [f"{name} has no counterpart" for name in left_out["unmatched"]]),
        (
            "left out",
            [
                f"scene {scene} ({count} frames) is in no split"
                for scene, count in left_out["scenes_in_no_split"].items()
            ],
        ),
        ("left out", [f"{name} is hidden, or a file manager's" for name in left_out["hidden"]]),
        ("labels", [describe_labels(name, counts) for name, counts in labels.items()]),
        (
            "labels",
            [f"{name} has no counterpart" for c in labels.values() for name in c["unmatched"]],
        ),
    ]
    for prefix, lines in sections:
        yield from (f"{prefix}: {line}" for line in lines[:MAX_LINE_COUNT])
        if len(lines) > MAX_LINE_COUNT:
            yield f"{prefix}: {len(lines) - MAX_LINE_COUNT:,} more, which --json lists"


def describe_labels(domain: str, counts: dict[str, Any]) -> str:
    if "error" in counts:
        return f"those of the {domain} frames cannot be used. {counts['error']}"
    if not counts["labelled"]:
        key = "labels" if domain == "synthetic" else "labelled"
        return f"none found for {domain} frames; `{key}` in a data file can name them"
    return (
        f"{counts['labelled']:,} {domain} frames have one, and {counts['unlabelled']:,} have none"
    )

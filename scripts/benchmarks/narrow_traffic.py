"""A narrow workload for a head to learn, of requests for configuration files:
`python -m scripts.benchmarks.narrow_traffic served.jsonl held-out.jsonl`. No request occurs twice."""

import argparse
import json
from itertools import product
from pathlib import Path
from random import Random

from draftline.cli.flags import positive

# Model-written.
_TASKS = (
    "Write a Kubernetes Deployment in YAML for the service {name}, with {replicas} replicas of the image {image} "
    "on port {port}.",
    "Write a Kubernetes Service in YAML that exposes {name} on port {port}.",
    "Write a docker-compose.yml for the service {name} with the image {image} on port {port}.",
    "Write an nginx server block that proxies {name}.example.com to port {port}.",
    "Write a Terraform resource for an AWS S3 bucket named {name} in {region}.",
)
_TEAMS = (
    *("billing", "search", "orders", "cart", "mail", "audit", "login", "media", "report", "stock", "chat", "profile"),
    *("payment", "shipping", "review", "catalog", "metrics", "backup", "booking", "support", "export", "alert"),
)
_ROLES = ("api", "worker", "gateway", "cache", "store", "queue", "proxy", "admin", "sync", "web")
_CHOICES = {
    "replicas": (1, 2, 3, 4, 5, 6),
    "image": ("nginx:1.25", "redis:7", "postgres:16", "node:20", "python:3.12", "golang:1.22", "mysql:8", "httpd:2.4"),
    "port": (80, 443, 3000, 5000, 5432, 6379, 8000, 8080, 8443, 9000),
    "region": ("us-east-1", "us-west-2", "eu-west-1", "eu-central-1", "ap-south-1", "ap-northeast-1"),
}
_NAMES_PER_HELD_OUT, _DRAWS = 10, 20


def _requests(names: list[str], count: int, random: Random) -> list[str]:
    drawn = (
        random.choice(_TASKS).format(name=random.choice(names), **{k: random.choice(v) for k, v in _CHOICES.items()})
        for _ in range(_DRAWS * count)
    )
    if len(requests := list(dict.fromkeys(drawn))) < count:
        raise SystemExit(f"found only {len(requests)} different requests, not {count}")
    return requests[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("served_file", type=Path)
    parser.add_argument("held_out_file", type=Path, help="for requests about services that the other file lacks")
    parser.add_argument("--served", type=positive, default=2000)
    parser.add_argument("--held-out", type=positive, default=200)
    args, random = parser.parse_args(), Random(0)
    names = ["-".join(parts) for parts in product(_TEAMS, _ROLES)]
    random.shuffle(names)
    cut = len(names) // _NAMES_PER_HELD_OUT
    parts = (args.served_file, names[cut:], args.served), (args.held_out_file, names[:cut], args.held_out)
    for path, own_names, count in parts:
        path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in _requests(own_names, count, random)))


if __name__ == "__main__":
    main()

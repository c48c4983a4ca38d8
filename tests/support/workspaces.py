"""Writes random workspaces with the traps of each package manager, and asks the real one about them."""

import json
import os
import posixpath
import subprocess
import tomllib

import yaml

PATHS = [
    "packages/a",
    "packages/b",
    "packages/b/inner",
    "packages/c",
    "apps/web",
    "apps/x/y",
    "tools",
]
# This directory has a manifest, which the workspace excludes.
EXCLUDED = "packages/old"


def random_graph(rng):
    """By path: each dependency, and whether it is a dev one. Only those make cycles."""
    paths = ["packages/a", *rng.sample(PATHS[1:], rng.randint(3, len(PATHS) - 1))]
    rng.shuffle(paths)
    return {
        path: {
            other: later >= position or rng.random() < 0.2
            for later, other in enumerate(paths)
            if other != path and rng.random() < (0.45 if later < position else 0.12)
        }
        for position, path in enumerate(paths)
    }


def name_of(path):
    return "pkg-" + path.replace("/", "-")


def tool(project, *command, **env):
    inherited = {name: os.environ[name] for name in ("RUSTUP_HOME", "GOROOT") if name in os.environ}
    rustup = {"RUSTUP_HOME": os.path.expanduser("~/.rustup")}
    env = {**project.env, **rustup, **inherited, "HOME": str(project.path.parent), **env}
    done = subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_javascript(project, graph, rng, kind="npm", scripts=None):
    patterns = ["packages/*", "./packages/b/inner/", "apps/**", "tools", f"!{EXCLUDED}"]
    root = {"name": "root", "private": True}
    if kind == "pnpm":
        project.write("pnpm-workspace.yaml", yaml.safe_dump({"packages": patterns}))
    else:
        root["workspaces"] = rng.choice([patterns, {"packages": patterns}])
    project.write("package.json", root)
    for path in (EXCLUDED, "apps/web/node_modules/installed"):
        project.write(f"{path}/package.json", {"name": name_of(path), "version": "1.0.0"})
    for path, edges in graph.items():
        manifest = {"name": f"@acme/{name_of(path)}", "version": "1.0.0", "scripts": scripts or {}}
        for other, is_dev in edges.items():
            name, relative = f"@acme/{name_of(other)}", posixpath.relpath(other, path)
            relative = relative if relative.startswith("../") else f"./{relative}"
            alias = f"alias-{name_of(other)}"
            forms = [(name, "^1.0.0"), (name, "*"), (alias, f"file:{relative}")]
            if kind == "pnpm":
                forms = [(name, "workspace:*"), (alias, f"workspace:{name}@*")]
                forms += [(alias, f"workspace:{relative}"), (alias, f"link:{relative}")]
            weak = ["devDependencies", "optionalDependencies"]
            key, spec = rng.choice(forms if kind in ("npm", "pnpm") else forms[:1])
            manifest.setdefault(rng.choice(weak) if is_dev else "dependencies", {})[key] = spec
        project.write(f"{path}/package.json", json.dumps(manifest, indent=2))


def ask_npm(project):
    tool(project, "npm", "install", "--offline", "--no-audit", "--no-update-notifier")
    members = json.loads(tool(project, "npm", "query", ".workspace", "--no-update-notifier"))

    def real(location):
        return os.path.relpath(os.path.realpath(project / location), project.path)

    return {one["location"]: (one["name"], set(map(real, one["to"]))) for one in members}


def ask_pnpm(project):
    tool(project, "pnpm", "install", "--offline", "--config.update-notifier=false")
    importers = yaml.safe_load((project / "pnpm-lock.yaml").read_text())["importers"]
    found = {}
    for member in json.loads(tool(project, "pnpm", "ls", "-r", "--depth", "-1", "--json")):
        path = os.path.relpath(member["path"], project.path)
        links = (entry["version"] for table in importers[path].values() for entry in table.values())
        edges = {posixpath.normpath(f"{path}/{link.removeprefix('link:')}") for link in links}
        found[path] = member["name"], edges
    return {path: member for path, member in found.items() if path != "."}


def write_uv(project, graph, rng):
    def spelt(path):
        return rng.choice([str, str.upper])(name_of(path).replace("-", rng.choice("-_.")))

    def manifest(name, edges):
        lists = {"dependencies": [], "extra": [], "dev": []}
        for other, is_dev in edges.items():
            requirement = spelt(other) + rng.choice(["", ">=1", " ; python_version > '3'"])
            lists[rng.choice(["extra", "dev"]) if is_dev else "dependencies"].append(requirement)
        lists = {key: json.dumps(values) for key, values in lists.items()}
        return (
            f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.11"\n'
            f"dependencies = {lists['dependencies']}\noptional-dependencies.x = {lists['extra']}\n"
            f'[dependency-groups]\ndev = {lists["dev"]}\nall = [{{include-group = "dev"}}]\n'
        )

    for path in (*graph, EXCLUDED):
        project.write(f"{path}/pyproject.toml", manifest(spelt(path), graph.get(path, {})))
    members = [
        "packages/[ac]",
        "packages/o*",
        *(path for path in graph if path not in PATHS[::3][:2]),
    ]
    root = manifest("root", {"packages/a": False}) if rng.random() < 0.5 else ""
    root += f'[tool.uv.workspace]\nmembers = {json.dumps(members)}\nexclude = ["packages/ol?"]\n'
    sources = "".join(f"{name_of(path)} = {{workspace = true}}\n" for path in graph)
    project.write("pyproject.toml", f"{root}[tool.uv.sources]\n{sources}")


def ask_uv(project):
    tool(project, "uv", "lock", "--offline")
    locked = tomllib.loads((project / "uv.lock").read_text())["package"]
    paths = {one["name"]: next(iter(one["source"].values())) for one in locked}

    def edges(one):
        groups = (
            one.get(key, {}).values() for key in ("optional-dependencies", "dev-dependencies")
        )
        lists = [one.get("dependencies", ()), *(entries for group in groups for entries in group)]
        return {paths[entry["name"]] for entries in lists for entry in entries}

    return {paths[one["name"]]: (one["name"], edges(one)) for one in locked}


def write_cargo(project, graph, rng):
    shared, patched = {}, {}
    for path in (*graph, EXCLUDED):
        tables = {}
        for other, is_dev in graph.get(path, {}).items():
            name, key = name_of(other), name_of(other)
            spec = f'{{path = "{posixpath.relpath(other, path)}", package = "{name}"}}'
            form = rng.choice(["path", "renamed", "shared", "patched"])
            if form in ("renamed", "shared"):
                key = f"{form}-{name}"
            if form == "shared":
                shared[key], spec = (
                    f'{{path = "{other}", package = "{name}"}}',
                    "{workspace = true}",
                )
            elif form == "patched":
                patched[name], spec = f'{{path = "{other}"}}', '"1"'
            ordinary = ["dependencies", "build-dependencies", "target.'cfg(unix)'.dependencies"]
            tables.setdefault("dev-dependencies" if is_dev else rng.choice(ordinary), {})[key] = (
                spec
            )
        project.write(f"{path}/src/lib.rs", "")
        head = f'[package]\nname = "{name_of(path)}"\nversion = "1.0.0"\nedition = "2021"\n'
        project.write(f"{path}/Cargo.toml", head + _tables(tables))
    # The others become members only as the dependencies of members.
    listed = [
        "packages/[aco]*",
        *(path for path in graph if name_of(path) in patched or rng.random() < 0.5),
    ]
    head = (
        f'[workspace]\nresolver = "2"\nmembers = {json.dumps(listed)}\nexclude = ["{EXCLUDED}"]\n'
    )
    project.write(
        "Cargo.toml", head + _tables({"workspace.dependencies": shared, "patch.crates-io": patched})
    )


def _tables(tables):
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {spec}\n" for key, spec in entries.items())
        for name, entries in tables.items()
    )


def ask_cargo(project):
    metadata = json.loads(tool(project, "cargo", "metadata", "--offline", "--format-version=1"))
    packages = {one["id"]: one for one in metadata["packages"]}
    paths = {
        key: os.path.relpath(os.path.dirname(one["manifest_path"]), project.path)
        for key, one in packages.items()
    }
    return {
        paths[node["id"]]: (packages[node["id"]]["name"], set(map(paths.get, node["dependencies"])))
        for node in metadata["resolve"]["nodes"]
        if node["id"] in metadata["workspace_members"]
    }


def write_go(project, graph, rng):
    for path in (*graph, EXCLUDED):
        lines = [f"example.com/{other} v0.0.0 // indirect" for other in graph.get(path, {})]
        block = "require (\n" + "".join(f"\t{line}\n" for line in lines) + ")\n"
        requires = rng.choice([block, "".join(f"require {line}\n" for line in lines)])
        project.write(
            f"{path}/go.mod", f'// module x\nmodule "example.com/{path}"\n\ngo 1.21\n{requires}'
        )
    first, *others = graph
    project.write(
        "go.work",
        f"go 1.21\nuse ./{first}\nuse (\n" + "".join(f'\t"./{path}"\n' for path in others) + ")\n",
    )


def ask_go(project):
    offline = {"GOPROXY": "off", "GOTOOLCHAIN": "local", "GOTELEMETRY": "off"}
    rows = tool(project, "go", "list", "-m", "-f", "{{.Path}} {{.Dir}}", **offline).splitlines()
    paths = {name: os.path.relpath(path, project.path) for name, path in map(str.split, rows)}
    found = {}
    for name, path in paths.items():
        module = json.loads(
            tool(project, "go", "mod", "edit", "-json", f"{path}/go.mod", **offline)
        )
        found[path] = name, {paths[entry["Path"]] for entry in module.get("Require") or ()}
    return found

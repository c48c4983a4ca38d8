"""Twelve files for an agent to migrate, with every way in which that can go."""

FILES = [f"src/{number:02}.txt" for number in range(12)]
SECOND_ROUND, NEVER = (2, 5, 9), 4
CONFLICTING, CLASHING = (1, 7), (3, 10)

# What the agent does for a file. Its last argument is the round.
_AGENT = f"""
number=$(expr "$(basename "$1" .txt)" + 0)
case $number,$2 in
  {NEVER},* | {" | ".join(f"{number},0" for number in SECOND_ROUND)}) echo wrong >> "$1" ;;
  *) echo migrated >> "$1" ;;
esac
case $number in
  {CONFLICTING[0]} | {CONFLICTING[1]}) echo "$1" > shared.txt ;;
  {CLASHING[0]} | {CLASHING[1]}) touch "port-$number" ;;
esac
"""
AGENT = "sh agent.sh {{ item }} {{ round.index }}"
LEFT_OUT = {f"fix[{NEVER}]@2/step_2": "EXIT_CODE", "land[6]": "CONFLICT", "land[9]": "CHECK_FAILED"}
ROUNDS = [3 if number == NEVER else 1 + (number in SECOND_ROUND) for number in range(12)]


def prepare(project):
    for name in (*FILES, "shared.txt"):
        project.write(name, "old\n")
    project.write("agent.sh", _AGENT)
    project.commit()


def steps(agent):
    test = 'tail -n 1 {{ item }} | grep -q migrated || { echo "NOT-MIGRATED {{ item }}"; exit 1; }'
    return [
        {
            "id": "fix",
            "for_each": {"glob": "src/**/*.txt"},
            "max_parallel": 4,
            "worktree": True,
            "rounds": 3,
            "tolerate": "all",
            "steps": [agent, {"run": test}],
        },
        {
            "id": "land",
            "apply": {"from": "fix", "check": "test $(ls | grep -c port-) -lt 2"},
            "tolerate": "all",
        },
    ]


def expected_files():
    files = {"shared.txt": f"{FILES[CONFLICTING[0]]}\n", f"port-{CLASHING[0]}": ""}
    for number, name in enumerate(FILES):
        is_applied = number not in (NEVER, CONFLICTING[1], CLASHING[1])
        files[name] = "old\n" + ("wrong\n" * (number in SECOND_ROUND) + "migrated\n") * is_applied
    return files


def actual_files(directory):
    paths = [*directory.glob("src/*"), *directory.glob("port-*"), directory / "shared.txt"]
    return {str(path.relative_to(directory)): path.read_text() for path in paths}

"""Where bash would evaluate a value again, it arrives exactly or the job does not start."""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_parallel.core.errors import TemplateError
from ci_parallel.templates.scripts import parse_script
from ci_parallel.templates.template import parse_template

IS_OLD_BASH = subprocess.run(["bash", "-c", "((BASH_VERSINFO < 5))"]).returncode == 0
pytestmark = pytest.mark.skipif(IS_OLD_BASH, reason="needs bash 5, and macOS comes with 3.2")

# In these scripts § is the template. Each prints the value, if that is of the kind it needs.
NUMBERS = [
    "printf %s $(( § ))",
    "printf %s $[§]",
    "printf %s $(( ${unset:-§} ))",
    "(( n = § )); printf %s $n",
    "for ((n = §; ; )); do printf %s $n; break; done",
    "let n=§; printf %s $n",
    "b=({0..9}); printf %s ${b[§]}",
    "s=0123456789; printf %s ${s:§:1}",
    "b[§]=1; printf %s ${!b[@]}",
    "b[0 + a[0] * 0 + §]+=1; printf %s ${!b[@]}",
    "b=([§]=1); printf %s ${!b[@]}",
    "declare -a b=(\n  [ § ]=1 # it's\n); printf %s ${!b[@]}",
    "declare b[§]=1; printf %s ${!b[@]}",
    "read b[§] <<< 1; printf %s ${!b[@]}",
    "unset a[§]; printf %s §",
    ": {b[§]}>/dev/null; printf %s ${!b[@]}",
    "[[ § \\\n -gt 1 ]] && printf %s §",
    "[[ a == b ||\n ( 1 -lt § ) ]] && printf %s §",
    "declare -r -i n=§; printf %s $n",
    "typeset -xi m=1 n=§; printf %s $n",
    "g() { local -ai n=(§); printf %s $n; }; g",
    "declare -i n; n=§; printf %s $n",
    "g() { n+=§; }; declare -i n; g; printf %s $n",
    "declare -i n; export n=§; printf %s $n",
    "declare -i n; : ${n:=§}; printf %s $n",
    "declare -i n; for n in §; do printf %s $n; done",
    "OPTIND=§; printf %s $OPTIND",
    "RANDOM=§; printf %s §",
    ": <<E\n$(( § ))\nE\nprintf %s §",
    "trap 'let n=§; printf %s $n' EXIT",
]
NAMES = [
    "declare §=1; printf %s §",
    "g() { local §; printf %s §; }; g",
    "export §=1; printf %s §",
    "readonly -a §; printf %s §",
    "declare -n r=§; : $r; printf %s ${!r}",
    "declare -n r; r=§; : $r; printf %s ${!r}",
    "read § <<< 1; printf %s §",
    "IFS= read -rp '> ' y § <<< 1; printf %s §",
    "mapfile -t § <<< 1; printf %s §",
    "printf -v § 1; printf %s §",
    "printf -v§ 1; printf %s §",
    "unset -v §; printf %s §",
    "[ -v § ] || printf %s §",
    "test ! -v § && printf %s §",
    "[[ -v § ]] || printf %s §",
    ": & wait -n -p §; printf %s §",
]
WORDS = [
    "echo >&§; printf %s §",
    "echo 1>& §; printf %s §",
    "PS4=§; set -x; printf %s §",
    "BASH_ENV=§ bash -c :; printf %s §",
    "compgen -W § >/dev/null; printf %s §",
    "declare -A m=([k]=1); unset m[§]; printf %s §",
    'declare -A m; m[§]=1; printf %s "${!m[@]}"',
    'declare -a b=§; printf %s "$b"',
    "declare a=§; printf %s §",
    "trap 'printf %s {{ item }}' EXIT",
    "trap -- printf\\ %s\\ § EXIT",
    "mapfile -c 1 -C 'printf %s {{ item }}; :' <<< 1",
]
# What the shell evaluates here is made from the value, so only the absence of `x` is checked.
INDIRECT = [
    "echo $(( $(echo §) ))",
    "[[ `echo §` -eq 1 ]]",
    "n=§; echo $((n + 1))",
    'n=§; [[ "${n}" -gt 1 ]]',
    "n=§; echo ${a[n]}",
    "n=§; echo ${!n}",
    "n=§; echo ${n@P}",
    "declare -i n; read n <<< §",
    "declare -i n; printf -v n %s §",
    "declare -i n; declare -n r=n; r=§",
    "declare -i n; export §",
    "declare §",
    "declare -§ n=§",
    'declare -a b="({{ item }})"',
    "printf § 1",
    "read -p § y <<< 1",
    "[ § ]",
    "[ {{ '-v' }} § ]",
    ": & wait -n §",
]
EXACT = NUMBERS + NAMES + WORDS
PAYLOADS = [
    "a[$(touch x)]",
    "a[`touch x`]",
    "$(touch x)",
    "($(touch x))",
    "(<(touch x))",
    "a[$(touch x)]=1",
    "n=a[$(touch x)]",
    "RANDOM=a[$(touch x)]",
    "-va[$(touch x)]",
    "-pa[$(touch x)]",
    "0]+a[$(touch x)",
    "; touch x",
    "'; touch x; '",
    '"; touch x; "',
    ["-v", "a[$(touch x)]", "-a", "1"],
]
SPELLINGS = ["{{ item }}", '"{{ item }}"', "'{{ item }}'", "\\\n{{ item }}"]
SURROUNDINGS = [
    "¶",
    "if true; then ¶\nfi",
    "f() { ¶\n}; f",
    "function f { ¶\n}; f",
    "case a in a) ¶\n;; esac",
    "true && (\n¶\n)",
    'printf %s "$( ¶\n)"',
    "y=$(echo a)#b; ¶",
    ": <<'E' # it's\n\"\nE\n¶",
]
PREFIXES = ["", "command ", "builtin ", "command -p -- ", "time -p ", "! ", "2>&2 ", "y=1 ", "\\"]
BUILTINS = ("let", "declare", "typeset", "read", "printf", "unset", "test", "trap", "export")


def bind(source, item):
    return parse_script(parse_template(source.replace("§", "{{ item }}"))).bind({"item": item})


def run(source, item):
    """What the script prints, or None if it is not started. It must not make the file `x`."""
    template = parse_script(parse_template("a=(0); " + source.replace("§", "{{ item }}")))
    try:
        script = template.bind({"item": item})
    except TemplateError:
        return None
    with TemporaryDirectory() as directory:
        done = subprocess.run(
            ["bash", "-c", script.text],
            cwd=directory,
            env={"PATH": os.environ["PATH"], **script.variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not Path(directory, "x").exists()
    return done.stdout


@pytest.mark.parametrize("source", EXACT + INDIRECT)
def test_no_payload_runs_in_any_position(source):
    for payload in PAYLOADS:
        output = run(source, payload)
        if source in EXACT and isinstance(payload, str):
            assert output in (None, payload)


@settings(max_examples=settings.default.max_examples * 5)
@given(
    position=st.sampled_from(EXACT + INDIRECT),
    spelling=st.sampled_from(SPELLINGS),
    prefix=st.sampled_from(PREFIXES),
    surroundings=st.lists(st.sampled_from(SURROUNDINGS), max_size=2, unique=True),
    payload=st.sampled_from(PAYLOADS[:-1]),
)
def test_in_a_generated_script_a_payload_arrives_exactly_or_not_at_all(
    position, spelling, prefix, surroundings, payload
):
    source = position if position.startswith("trap '") else position.replace("§", spelling)
    if source.startswith(BUILTINS) and "=(" not in source:
        source = prefix + source
    for surrounding in surroundings:
        source = surrounding.replace("¶", source)
    output = run(source, payload)
    if position in EXACT:
        assert output in (None, payload)


@pytest.mark.parametrize(
    ("source", "item"),
    [
        *((source, 7) for source in NUMBERS),
        *((source, "name_1") for source in NAMES),
        *((source, "v1.2-b") for source in WORDS),
    ],
)
def test_a_plain_value_arrives(source, item):
    assert run(source, item) == str(item)


@pytest.mark.parametrize(
    "source",
    [
        '[ "§" = b ] || printf %s §',
        "[ § = § ] && [[ § == § && -n § ]] && printf %s §",
        "[ § -gt 1 ] || printf %s §",
        'export X=§; printf %s "$X"',
        'f() { local y=§; printf %s "$y"; }; f',
        'declare -i n=1; declare y=§; printf %s "$y"',
        'f() { local -n out=$1; out=§; }; f y; printf %s "$y"',
        'b=(§); b[1]=§; declare -A m=([k]=§); printf %s "${m[k]}"',
        'read -r y <<< §; printf %s "$y"',
        'read -r -p § y <<< §; printf %s "$y"',
        'printf -v y %s §; printf %s "$y"',
        'for y in §; do printf %s "$y"; done',
        "f=§; trap 'printf %s \"$f\"' EXIT",
        "trap 'trap \"printf %s §\" EXIT' USR1; kill -USR1 $$",
        ": let read unset b[§]=1 -v §; printf %s § 2>&1",
        'echo \'{"a": "§"}\'>out.json; printf %s §',
        'y=§; (( ${#y} > 1 )) && printf %s "${y:0}"',
        'y=$(cat <<E\n`printf %s "§"`\nE\n); printf %s "$y"',
        'export {{ "X=" ~ item }}; printf %s "$X"',
    ],
)
def test_where_nothing_is_evaluated_any_value_arrives(source):
    item = "it's a[$(touch x)] `touch x`"
    assert run(source, item) == item


@pytest.mark.parametrize(
    ("source", "item", "output"),
    [
        ("eval §", "printf a; printf b", "ab"),
        ("trap § EXIT", "printf a; printf b", "ab"),
        ("§ arg", "printf", "arg"),
        ("§ arg", ["printf", "<%s>"], "<arg>"),
        ('printf "§\\n"', "a b", "a b\n"),
        ('export §; printf %s "$A$B"', ["A=1", "B=b c"], "1b c"),
        ("[[ $(printf %s § | wc -c) -gt 1 ]] && printf long", "app/[id]/a b$", "long"),
        ("declare -A m=([§]=1); printf %s \"${m['§']}\"", "it's a key", "1"),
        ("printf %s $(( § + 1 ))", "-3", "-2"),
        ("printf %s $(( 10#§ ))", "08", "8"),
        ("printf a >&§", 1, "a"),
    ],
)
def test_an_ordinary_script_works(source, item, output):
    assert run(source, item) == output


@pytest.mark.parametrize("item", ["", "n", "1+1", 1.5, "1\n", "٣", True, None])
def test_arithmetic_takes_only_an_integer(item):
    with pytest.raises(TemplateError, match="is used in arithmetic, so it must be an integer"):
        bind("echo $(( § ))", item)


def test_a_trap_removes_only_the_file_that_the_value_names(project):
    project.write("old notes", "")
    project.write("notes", "")
    project.run("- for_each: [old notes]\n  run: trap 'rm -f {{ item }}' EXIT")
    assert [path.name for path in project.path.glob("*notes")] == ["notes"]


def test_an_unsafe_value_fails_its_job_before_it_starts(project):
    ran = project.run("- for_each: ['a[$(touch x)]']\n  run: touch started; echo $(( {{ item }} ))")
    assert ran.error == "TEMPLATE_ERROR: {{ item }} is used in arithmetic, so it must be an integer"
    assert not (project / "started").exists()

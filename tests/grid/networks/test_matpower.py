"""MATPOWER case files."""

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from hellingerpm.grid import estimate, from_branches, from_matpower, simulate

pytestmark = pytest.mark.containers

CASE = """function mpc = tiny
mpc.version = '2';
mpc.baseMVA = 50;
%% bus type Pd Qd Gs Bs area Vm Va
mpc.bus = [
	10	3	0	0	0	0	1	1	4	110	1	1.1	0.9;
	20	1	20	5	1	10	1	1	0	110	1	1.1	0.9;
	35	1	30	9	0	0	1	1	0	20	1	1.1	0.9;
	40	4	0	0	0	0	1	1	0	20	1	1.1	0.9;
];
mpc.branch = [
	10	20	0.01	0.1	0.02	0	0	0	0	0	1	-360	360;
	20	35	0	0.2	0	0	0	0	0.98	30	1	-360	360;
	10	35	0.01	0.1	0	0	0	0	0	0	0	-360	360;
	35	40	0.01	0.1	0	0	0	0	0	0	1	-360	360;
];
"""
FROM_OHMS = """Vbase = mpc.bus(1, BASE_KV) * 1e3;  % volts
Sbase = mpc.baseMVA * 1e6;
mpc.branch(:, [BR_R BR_X]) = mpc.branch(:, [BR_R BR_X]) / (Vbase^2 / Sbase);
"""
VA, VM = [4, 1, -33, np.nan], [1.02, 1.0, 0.99, np.nan]


def read_case_text(tmp_path, text):
    path = tmp_path / "tiny.m"
    path.write_bytes(text.encode())
    return from_matpower(path)


@pytest.mark.parametrize(
    "text",
    [
        CASE,
        "\ufeff% Réseau\n" + CASE.replace("\n", "\r\n"),
        CASE.replace("0\t", "0, "),
        CASE.replace(";\n\t", "; "),
        CASE.replace("0.02\t", "0.02 ... more\n").replace("];", "]"),
        "% mpc.baseMVA = 1;\n" + CASE,
        CASE.replace("0.01\t0.1\t", "2.42\t24.2\t").replace("0\t0.2\t", "0\t48.4\t") + FROM_OHMS,
        "%{\nmpc.baseMVA = 1;\n%}\n" + CASE,
        CASE + "mpc.bus(:, [PD, QD]) = mpc.bus(:, [PD, QD]) / 1e3;",
        CASE.replace("= 50;", "= 150/3;").replace("0.98", "49/50").replace("110", "110/sqrt(3)"),
        CASE.replace("= 50;", "= [5e1];") + "end",
        CASE.replace("mpc.baseMVA = 50", "base = 10; mpc.baseMVA = -2^2 + 5.4 * base"),
        CASE + "mpc.bus_name = {'Åre 5%'; 'it''s ]; mpc.baseMVA = 1'};",
        CASE + "%{\n%{\n%}\nmpc.baseMVA = 1;\n%}\n",
        CASE
        + "[PQ, PV, ...\n REF] = idx_bus; pf = 0.9; mpc.bus(:, QD) = mpc.bus(:, PD) * acos(pf);",
        CASE + "fixed = 0;\nif fixed\n k = find(isinf(mpc.bus(:, 3)));\n mpc.gen(k, PG) = 0;\nend",
    ],
)
def test_m_file_matches_branch_table(tmp_path, text):
    network = read_case_text(tmp_path, text)
    branches = pd.DataFrame(
        [[10, 20, 0.01, 0.1, 0.02, 1, 0, True], [20, 35, 0, 0.2, 0, 0.98, 30, True],
         [10, 35, 0.01, 0.1, 0, 1, 0, False], [35, 40, 0.01, 0.1, 0, 1, 0, False]],
        columns=["from_bus", "to_bus", "r", "x", "b", "ratio", "shift_degree", "in_service"],
        index=[1, 2, 3, 4],
    )  # fmt: skip
    buses = {"g": [0, 0.02, 0, 0], "b": [0, 0.2, 0, 0], "in_service": [True, True, True, False]}
    table = from_branches(branches, pd.DataFrame(buses, [10, 20, 35, 40]), base_mva=50)
    meters = simulate(table, VA, VM)
    fit = estimate(network, meters.assign(value=meters["true_value"]))
    np.testing.assert_allclose(fit.params.to_dataarray(), [VA, VM], atol=1e-7)
    assert fit.converged and not fit.outliers.any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CASE + "mpc.branch(:, [3 4]) = mpc.branch(:, [3 4]) / 2;", "by code"),
        (CASE.replace("0.98\t", ""), "Row 2 of mpc.branch"),
        (CASE.replace("0.98", "1 - 0.02"), "line 13: Row 2 of mpc.branch holds '-'"),
        (CASE.replace("0.98", "0_98"), "line 13: Row 2 of mpc.branch holds '0_98'"),
        (CASE.replace("0.98", "2^3^2"), "line 13: Row 2 of mpc.branch holds"),
        (CASE.replace("0.02\t", "...\n0.02\t").replace("0.98", "x"), "line 14: Row 2"),
        (CASE.replace("\t30\t1", "\t\u221230\t1"), r"line 13: .*U\+2212 \(MINUS SIGN\)"),
        (CASE.replace("= 50;", "= 1\u00a0050;"), "line 3: .*NO-BREAK SPACE"),
        (CASE.replace("= 50;", "= 50/0;"), "line 3: unsupported statement"),
        (CASE.removesuffix("];\n"), "line 11: a bracket is never closed"),
        (CASE.removesuffix(";\n") + "';", "line 11: unsupported statement"),
        (CASE.removesuffix(";\n") + " * 2;", "line 11: unsupported statement"),
        (CASE + "if 0\n", "line 17: this 'if' has no 'end'"),
        (CASE.replace("\t20\t1\t20", "\t20.5\t1\t20"), "Rows 2 of mpc.bus need an integer"),
        (CASE.replace("10\t3\t", "10\t1\t"), "no reference bus"),
        (CASE.replace("35\t40", "35\t41"), "Branches 4 end at a missing"),
        ("from,to\n1,2", "line 1: unsupported statement"),
        ("", "no mpc.baseMVA"),
    ],
)
def test_invalid_m_file_raises_error(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_case_text(tmp_path, text)


@pytest.mark.parametrize(
    "statement",
    [
        "mpc.branch(mpc.branch(:,1) == 20, 11) = 0;",
        "mpc.bus(:, BS) = 0;",
        "mpc.bus(:, [PD BS]) = 0;",
        "mpc.bus(:, PD) = [];",
        "mpc.bus(3) = 0;",
        "mpc.branch(2, :) = [];",
        "mpc.baseMVA = 100;",
        "mpc.baseMVA(1) = 100;",
        "mpc.('baseMVA') = 100;",
        "mpc = ext2int(mpc);",
        "[mpc.baseMVA, x] = deal(1, 2);",
        "[BS, PD] = idx_bus;",
        "PD = 6; mpc.bus(:, PD) = 0;",
        "x = evalc('mpc.baseMVA = 1');",
        "apply_outages",
        "for k = 1:2, mpc.gen(k, 2) = 0; end",
        "return; mpc.gen = [];",
        "if 0, " + FROM_OHMS.replace("% volts", "").replace("\n", " ") + "end",
    ],
)
def test_statement_that_could_alter_the_network_is_rejected_by_line(tmp_path, statement):
    with pytest.raises(ValueError, match="tiny.m, line 17: unsupported statement"):
        read_case_text(tmp_path, CASE + statement)


def test_undecodable_bytes_are_accepted_only_in_comments(tmp_path):
    path = tmp_path / "tiny.m"
    path.write_bytes(("% Réseau\n" + CASE).encode("cp1252"))
    assert from_matpower(path).base_mva == 50
    path.write_bytes(CASE.replace("\t30\t1", "\t\u201330\t1").encode("cp1252"))
    with pytest.raises(ValueError, match="line 13: invalid character"):
        from_matpower(path)


def test_mat_file_matches_m_file(tmp_path):
    blocks = [block.split("]")[0].replace(";", "") for block in CASE.split("[")[1:]]
    rows = {
        name: np.loadtxt(text.strip().split("\n")) for name, text in zip(("bus", "branch"), blocks)
    }
    savemat(tmp_path / "tiny.mat", {"mpc": {"version": "2", "baseMVA": 50.0, **rows}})
    networks = from_matpower(tmp_path / "tiny.mat"), read_case_text(tmp_path, CASE)
    pd.testing.assert_frame_equal(*(simulate(n, VA, VM, random_seed=0) for n in networks))
    (tmp_path / "text.mat").write_text(CASE)
    with pytest.raises(ValueError, match="not a MAT-file"):
        from_matpower(tmp_path / "text.mat")

"""What a rehearsal cannot show: time-outs, long logs, the sanitizer's reports, and comparisons that must fail."""

import math
import random
import tarfile
import tempfile
import time
import unittest
from pathlib import Path

from gpu_check import parity, results, sanitize
from gpu_check.harness import Check, Failure, Output, Skipped


class Stages(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / "results"
        self.folder.mkdir()

    def test_a_command_that_hangs_is_killed_with_its_children_and_keeps_its_log(self) -> None:
        check = Check(Path("vlft"), False, [], None, None, [], self.folder, self.folder, {})
        log = check.result_path("hang.out")

        def end_once_started() -> None:
            if log.read_text():
                check.deadline = 0

        with self.assertRaisesRegex(Failure, "hang ran out of time"):
            check.run("hang", ["/bin/sh", "-c", "sleep 1000 & echo $!; wait"], poll=end_once_started)
        command_line = Path("/proc", log.read_text().strip(), "cmdline")
        for _ in range(500):
            if not command_line.exists() or not command_line.read_bytes():  # a zombie has none
                return
            time.sleep(0.01)
        self.fail("the child is still running")

    def test_the_archive_stays_small_and_keeps_both_ends_of_a_long_log(self) -> None:
        (self.folder / "long.err").write_bytes(b"first" + random.Random(0).randbytes(20 << 20) + b"last")
        (self.folder / "summary.json").write_text("[]")
        path = results.write_archive(self.folder)
        self.assertLess(path.stat().st_size, 16 << 20)
        with tarfile.open(path) as archive:
            long, summary = (file.read() for file in map(archive.extractfile, archive) if file)
        self.assertEqual((long[:5], long[-4:], summary), (b"first", b"last", b"[]"))

    def test_the_sanitizer_is_clean_faulty_or_refused(self) -> None:
        def verdict(status: int, *lines: str) -> str:
            report = "".join(f"========= {line}\n" for line in ("COMPUTE-SANITIZER", *lines))
            return sanitize.verdict(Output(status, report, "error: vlft's own"))

        self.assertEqual(verdict(0, "ERROR SUMMARY: 0 errors"), "ERROR SUMMARY: 0 errors")
        with self.assertRaisesRegex(Failure, "Invalid __global__ read.*matmul_fp8_t"):
            verdict(1, "Invalid __global__ read of size 16 bytes", "    at matmul_fp8_t+0x90", "ERROR SUMMARY: 1 error")
        with self.assertRaisesRegex(Failure, "Race reported"):
            verdict(1, "Error: Race reported between Write access at norm_forward+0x70")
        with self.assertRaisesRegex(Failure, "vlft's own"):
            verdict(1, "Target application returned an error", "ERROR SUMMARY: 0 errors")
        with self.assertRaisesRegex(Skipped, "not supported"):
            verdict(1, "Error: Device not supported")
        with self.assertRaisesRegex(Skipped, "before first"):
            verdict(
                255,
                "Error: process didn't terminate successfully",
                "    The application may have hit an error",
                "Error: Target application terminated before first instrumented API call",
            )

    def test_an_error_past_its_limit_or_nan_fails(self) -> None:
        limits = parity.F32_LIMITS
        self.assertEqual(parity.require_within({"change": [0.001, 0.01]}, limits), {"change": 0.01})
        for error in (0.011, math.nan):
            with self.assertRaisesRegex(Failure, "change is off"):
                parity.require_within({"change": [0.001, error]}, limits)

    def test_only_models_that_choose_experts_are_spared_the_bf16_golden(self) -> None:
        experts = {case.name: parity.experts(case.name) for case in parity.CASES.iterdir()}
        spared = {name for name, (chosen, count) in experts.items() if chosen != count}
        self.assertEqual(spared, {name for name in experts if "-moe" in name or name.startswith("glm5-next")})

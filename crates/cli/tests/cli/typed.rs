//! Flags and values as people type them.

use crate::rig::{Ran, Rig};

const PLAN: &str = "plan --json --engine vllm --device-name NVIDIA_H200";

#[test]
fn other_spellings_give_the_plain_ones_result() {
    let (rig, moe) = (Rig::new(), format!("{PLAN} fused-moe --model Mixtral-8x7B -tp 2"));
    let dense = format!("{PLAN} w8a8-block");
    let cases: [(&str, &[&str], &str); 13] = [
        (&dense, &["--shape", "4608,7168"], "--shape 4608x7168"),
        (&dense, &["--shape", "(4608, 7168)"], "--shape 4608x7168"),
        (&dense, &["--shape", "512 × 256, 256X128"], "--shape 512x256 256x128"),
        (&moe, &["--batch-size", "1, 2, 4"], "--batch-size 1 2 4"),
        (&moe, &["--batch-size", "1,", "16,512"], "--batch-size 1 16 512"),
        (&moe, &["--batch-size", "[8, 192]"], "--batch-size 8 192"),
        (&moe, &["--dtype", "torch.bfloat16"], "--dtype bf16"),
        (&moe, &["--dtype", "FP8-W8A8"], "--dtype fp8_w8a8"),
        (&moe, &["--ep", "2"], "--ep-size 2"),
        (&moe, &["--ep"], "--ep-size 2"),
        (&moe, &["-ep", "-dp", "2"], "--enable-expert-parallel --dp-size 2"),
        ("plan --json cpu-moe", &["--quant", "INT4_G64"], "--quant int4-g64"),
        ("plan --json cpu-moe", &["--path", "AVX2"], "--path avx2"),
    ];
    for (job, typed, plain) in cases {
        let plain = rig.run(&format!("{job} {plain}")).succeeded().out;
        assert_eq!(Ran::of(rig.command(job).args(typed)).succeeded().out, plain, "{typed:?}");
    }
}

#[test]
fn a_comma_that_may_group_digits_is_refused() {
    let rig = Rig::new();
    rig.run("plan --batch-size 1,024").refused(2, "write 1024 for one size, or 1 24 for two");
    rig.run("plan --batch-size 512,4,096").refused(2, "4,096 is ambiguous");
    rig.run("plan --batch-size 8,192").refused(2, "ambiguous");
    rig.run("plan --shape 4,096").refused(2, "such as 4608x7168");
    rig.run("plan --shape 4,608x7,168").refused(2, "such as 4608x7168");
}

#[test]
fn no_hint_points_the_wrong_way() {
    let rig = Rig::new();
    for line in ["plan --dtype fp4", "plan --engine trtllm", "plan attention", "plan --zzz"] {
        let err = rig.run(line).failed(2, "").err;
        assert!(!err.contains("did you mean") && !err.contains("tip:"), "{err}");
    }
    rig.run("install --undo").refused(1, "give --engine");
}

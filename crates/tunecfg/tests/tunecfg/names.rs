use std::fs;
use std::path::{Component, Path};

use proptest::prelude::*;
use tiletune_tunecfg::{Dtype, Engine, FileName, LoraKernel};

use crate::{H100, seeded};

const W8A8: FileName = FileName::W8a8 { n: 576, k: 7168, block_shape: [128, 128] };
const LORA: FileName = FileName::Lora { kernel: LoraKernel::Shrink, k: 1024, rank: 64, slices: 3 };
const MOT: FileName = FileName::Mot { dtype: Dtype::Int8W8a8 };

fn moe(dtype: Dtype, block_shape: Option<[u32; 2]>, per_channel: bool, down: bool) -> FileName {
    FileName::FusedMoe { experts: 8, width: 512, dtype, block_shape, per_channel, down }
}

fn plain_moe() -> FileName {
    moe(Dtype::W16a16, None, false, false)
}

#[test]
fn each_engine_has_its_own_spelling() {
    let block = moe(Dtype::Fp8W8a8, Some([128, 128]), false, true);
    let int8 = moe(Dtype::Int8W8a8, None, true, false);
    let int4 = moe(Dtype::Int4W4a16, Some([0, 32]), false, false);
    let native = FileName::native("cpu-moe", [("E", 8), ("H", 64)]);
    #[rustfmt::skip]
    let cases = [
        (&block, Engine::Vllm, "NVIDIA H200 NVL", "E=8,N=512,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128]_down.json"),
        (&block, Engine::Sglang, "NVIDIA H200 NVL", "configs/triton_3_6_0/E=8,N=512,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128, 128]_down.json"),
        (&int8, Engine::Vllm, "NVIDIA  GH200 / x", "E=8,N=512,device_name=NVIDIA_GH200_x.json"),
        (&int8, Engine::Sglang, "A  B", "configs/triton_3_6_0/E=8,N=512,device_name=A__B,dtype=int8_w8a8,per_channel_quant=True.json"),
        (&int4, Engine::Vllm, "X", "E=8,N=512,device_name=X,dtype=int4_w4a16.json"),
        (&int4, Engine::Sglang, "X", "configs/triton_3_6_0/E=8,N=256,device_name=X,dtype=int4_w4a16.json"),
        (&W8A8, Engine::Vllm, "NVIDIA H200 NVL", "N=576,K=7168,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128,128].json"),
        (&W8A8, Engine::Sglang, "X", "N=576,K=7168,device_name=X,dtype=fp8_w8a8,block_shape=[128, 128].json"),
        (&LORA, Engine::Sglang, "NVIDIA H200", "csgmv_configs/triton_3_6_0/lora_shrink,K=1024,R=64,S=3,device=NVIDIA_H200.json"),
        (&MOT, Engine::VllmOmni, H100, "device_name=H10080GBHBM3,dtype=w16a16.json"),
        (&MOT, Engine::VllmOmni, "NVIDIA A800-SXM4", "device_name=A100SXM4,dtype=w16a16.json"),
        (&native, Engine::Native, "Intel(R) Xeon(R) @ 2.10GHz", "tiletune-cpu-moe,E=8,H=64,device=Intel_R_Xeon_R_2.10GHz.json"),
    ];
    for (name, engine, device, expected) in cases {
        assert_eq!(name.path(engine, device, Some("3.6.0+git1a2b")).unwrap(), Path::new(expected));
    }
}

#[test]
fn names_that_cannot_be_formed_say_why() {
    let cases = [
        (LORA.path(Engine::Vllm, H100, None), "read only by sglang"),
        (W8A8.path(Engine::Native, H100, None), "read only by vllm and sglang"),
        (LORA.path(Engine::Sglang, H100, None), "--triton-version"),
        (LORA.path(Engine::Sglang, H100, Some("../3.6.0")), "not a Triton version"),
        (W8A8.path(Engine::Sglang, "x/../y", None), "contains '/'"),
        (W8A8.path(Engine::Vllm, " ", None), "empty"),
        (W8A8.path(Engine::Vllm, &"x".repeat(300), None), "longer than 255 bytes"),
        (FileName::native("cpu-moe", [("model", "a/b")]).path(Engine::Native, H100, None), "must be letters"),
    ];
    for (result, reason) in cases {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn names_that_a_loader_never_forms_say_why() {
    for (name, reason) in [
        ("E=8,N=4,device_name=X,dtype=float8.json", "never forms the dtype tag \"float8\""),
        ("E=8,N=4,device_name=X,dtype=int8_w8a8.json", "look for \"E=8,N=4,device_name=X.json\""),
        ("E=8,N=4,device_name=X,dtype=fp8_w8a8,block_shape=[64, 64].json", "block_shape=[64,64].json\" instead"),
        ("E=8,N=4,device_name=.json", "device name is empty"),
        ("E=8,N=4,device_name=X,backend=other.json", "backend=other"),
        ("E=0,N=4,device_name=X.json", "not a size"),
        ("notes.json", "not that of"),
    ] {
        let error = FileName::parse(Engine::Vllm, name).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn sglang_tries_its_own_version_then_moe_by_number_and_lora_by_text() {
    for (name, package, fallback) in [
        (plain_moe(), "sglang/srt/layers/moe/moe_runner/triton_utils", "3.10.0"),
        (LORA, "sglang/kernels/ops/lora/dense", "3.9.0"),
        (LORA, "python/sglang/srt/lora/triton_ops", "3.9.0"),
    ] {
        let root = tempfile::tempdir().unwrap();
        let at = |version| root.path().join(package).join(name.path(Engine::Sglang, H100, Some(version)).unwrap());
        let find = |device, version| name.find_shipped(Engine::Sglang, device, version, root.path()).unwrap();
        assert_eq!(find(H100, None), None);
        for version in ["3.2.0", "3.9.0", "3.10.0"] {
            fs::create_dir_all(at(version).parent().unwrap()).unwrap();
            fs::write(at(version), "{}").unwrap();
        }
        assert_eq!(find(H100, Some("3.2.0")), Some(at("3.2.0")));
        assert_eq!(find(H100, Some("3.6.0")), Some(at(fallback)));
        assert_eq!(find("NVIDIA L4", None), None);
    }
}

fn any_name() -> impl Strategy<Value = (FileName, Engine)> {
    let size = || 2..100_000u32;
    let engine = || prop::sample::select(&[Engine::Vllm, Engine::Sglang][..]);
    let dtype = || prop::sample::select(&[Dtype::W16a16, Dtype::Fp8W8a8, Dtype::Int8W8a8, Dtype::Int8W8a16][..]);
    let moe_dtype = prop_oneof![dtype(), Just(Dtype::Int4W4a16)];
    let kernel = prop::sample::select(&[LoraKernel::Shrink, LoraKernel::Expand][..]);
    let moe = (size(), size(), moe_dtype, prop::option::of([0..3u32, 0..3]), any::<bool>(), any::<bool>()).prop_map(
        |(experts, width, dtype, block_shape, per_channel, down)| FileName::FusedMoe {
            experts,
            width,
            dtype,
            block_shape,
            per_channel,
            down,
        },
    );
    prop_oneof![
        (moe, engine()),
        (
            (size(), size(), [size(), size()]).prop_map(|(n, k, block_shape)| FileName::W8a8 { n, k, block_shape }),
            engine()
        ),
        (kernel, size(), size(), 1..4u32)
            .prop_map(|(kernel, k, rank, slices)| (FileName::Lora { kernel, k, rank, slices }, Engine::Sglang)),
        dtype().prop_map(|dtype| (FileName::Mot { dtype }, Engine::VllmOmni)),
        prop::collection::vec(("[a-zA-Z]{1,6}", "[a-z0-9_.-]{1,6}"), 0..4)
            .prop_map(|tags| (FileName::native("w8a8-block", tags), Engine::Native)),
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_rendered_name_parses_back((name, engine) in any_name(), device in "[B-Z][A-Za-z0-9 ()-]{0,20}") {
        let rendered = name.render(engine, &device).unwrap();
        let (parsed, spelt) = FileName::parse(engine, &rendered).unwrap();
        prop_assert_eq!(parsed.render(engine, &spelt).unwrap(), rendered.clone());
        if !matches!(name, FileName::FusedMoe { .. } | FileName::Mot { .. }) {
            prop_assert_eq!(parsed, name);
        }
        if engine == Engine::Native {
            prop_assert!(Engine::ALL.iter().all(|&other| other == engine || FileName::parse(other, &rendered).is_err()));
        }
    }

    #[test]
    fn no_path_leaves_the_save_folder(
        (name, engine) in any_name(),
        device in "(\\.\\.|[/\\\\ a\\x00é]){0,6}",
        version in "(3\\.6\\.0)?(\\.\\.|[/+a3.]){0,5}",
    ) {
        if let Ok(path) = name.path(engine, &device, Some(&version)) {
            prop_assert!(path.components().all(|part| matches!(part, Component::Normal(_))));
            prop_assert!(matches!(path.components().count(), 1 | 3));
        }
    }

    #[test]
    fn a_damaged_name_is_refused_or_renders_to_itself((name, engine) in any_name(), at: prop::sample::Index, insert in "[\\[\\],=0é _]{0,2}", cut in 0..3usize) {
        let mut text = name.render(engine, H100).unwrap();
        let at = at.index(text.len());
        text.replace_range(at..text.len().min(at + cut), &insert);
        if let Ok((parsed, device)) = FileName::parse(engine, &text) {
            prop_assert_eq!(parsed.render(engine, &device).unwrap(), text);
        }
    }
}

//! Binds a call's arguments to a kernel's parameters by the rules of Triton's JIT, so that the binary is the engine's.

use serde::Serialize;
use serde_json::json;
use tiletune_launch::{Parameter, SCRATCH, Usual};

use crate::protocol::Value;
use crate::{Arg, Call, Dtype, Error, Target};

/// All that decides a binary, beside the source and the compiler.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Job {
    function: &'static str,
    arch: u32,
    bindings: Vec<Binding>,
    options: Options,
    /// Whether the launch brings global scratch memory.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    scratch: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Options {
    num_warps: u32,
    num_stages: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    maxnreg: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
enum Binding {
    Default {},
    Constant { value: serde_json::Value },
    RunTime { r#type: String, aligned: bool },
}

/// The compile job and the run-time arguments. Unless `exact`, varying arguments do not shape the binary.
pub fn bind(target: &Target, call: &Call, exact: bool) -> Result<(Job, Vec<Value>), Error> {
    let function = call.function;
    let parameters = target.parameters(function);
    let parameters = parameters.ok_or_else(|| Error::Kernel(format!("this release has no kernel {function}")))?;
    let mut values = Vec::new();
    let bindings = parameters.iter().map(|parameter| match (call.get(&parameter.name), &parameter.usual) {
        (Some(arg), _) => Ok(bind_one(parameter, arg, exact, &mut values)),
        (None, Some(Usual { value })) if parameter.constant || value.is_null() => {
            Ok(Binding::Constant { value: value.clone() })
        }
        (None, Some(Usual { value })) if value.is_i64() => {
            Ok(bind_one(parameter, &Arg::Int(value.as_i64().unwrap_or_default()), exact, &mut values))
        }
        _ if parameter.has_default => Ok(Binding::Default {}),
        _ => Err(Error::Kernel(format!(
            "this release's {function} has a parameter `{}` that tiletune does not know; \
             update tiletune, or point --engine-path at a supported release",
            parameter.name
        ))),
    });
    let bindings = bindings.collect::<Result<_, _>>()?;
    // It is the first of the pointers that follow the kernel's own parameters.
    let scratch = if let Some(Arg::Tensor(scratch)) = call.get(SCRATCH) { Some(scratch) } else { None };
    values.extend(scratch.map(|scratch| Value::Pointer(scratch.spec.name.clone())));
    let maxnreg = Some(call.max_registers).filter(|&limit| limit > 0);
    let options = Options { num_warps: call.warps, num_stages: call.stages, maxnreg };
    Ok((Job { function, arch: target.arch(), bindings, options, scratch: scratch.is_some() }, values))
}

fn bind_one(parameter: &Parameter, arg: &Arg, exact: bool, values: &mut Vec<Value>) -> Binding {
    let constant = |value| Binding::Constant { value };
    let hinted = !parameter.plain && !parameter.unaligned;
    let (value, r#type, aligned) = match arg {
        Arg::Bool(on) => return constant(json!(on)),
        Arg::VaryingBool(on) => return constant(json!(*on && exact)),
        Arg::Dtype(Dtype::Fp8) => return constant(json!("float8e4nv")),
        Arg::Dtype(dtype) => return constant(json!(dtype.name())),
        Arg::Tuple(items) => return constant(json!(items)),
        &Arg::Int(number) | &Arg::Varying(number) => {
            let specialised = exact || matches!(arg, Arg::Int(_));
            if parameter.constant || number == 1 && specialised && !parameter.plain {
                return constant(json!(number));
            }
            let width = if i32::try_from(number).is_ok() { "i32" } else { "i64" };
            (Value::Int(number), width.to_owned(), hinted && specialised && number % 16 == 0)
        }
        Arg::Float(number) if parameter.constant => return constant(json!(number)),
        Arg::Float(number) => (Value::Int(number.to_bits().into()), "fp32".to_owned(), false),
        Arg::Tensor(tensor) => {
            (Value::Pointer(tensor.spec.name.clone()), format!("*{}", tensor.dtype().triton_name()), hinted)
        }
        Arg::Descriptor { tensor, shape, block } => {
            let value = Value::Descriptor { tensor: tensor.spec.name.clone(), shape: shape.clone() };
            (value, format!("tensordesc<{}{block:?}>", tensor.dtype().triton_name()), false)
        }
        // `None`, and what only a native kernel takes.
        _ => return constant(json!(null)),
    };
    values.push(value);
    Binding::RunTime { r#type, aligned }
}

#[cfg(test)]
mod tests {
    use tiletune_space::GpuLimits;

    use super::*;

    fn target(parameter: Parameter) -> Target {
        let functions = [("kernel".to_owned(), vec![Parameter { name: "x".into(), ..parameter }])].into();
        Target::of_release(GpuLimits::h100(), functions, None)
    }

    fn bound(parameter: Parameter, arg: Arg, exact: bool) -> (String, usize) {
        let call = Call::new("kernel", [1; 3]).arg("x", arg).arg("of_another_release", 7_u32);
        let (job, values) = bind(&target(parameter), &call, exact).unwrap();
        (json!(job.bindings[0]).to_string(), values.len())
    }

    #[test]
    fn integers_are_specialised_as_the_jit_does() {
        let (usual, plain) = (Parameter::default, || Parameter { plain: true, ..Parameter::default() });
        let run_time = |width, aligned| (json!({"type": width, "aligned": aligned}).to_string(), 1);
        assert_eq!(bound(usual(), Arg::Int(1), false), (r#"{"value":1}"#.into(), 0));
        assert_eq!(bound(usual(), Arg::Int(0), false), run_time("i32", true));
        assert_eq!(bound(usual(), Arg::Int(24), false), run_time("i32", false));
        assert_eq!(bound(usual(), Arg::Int(1 << 31), false), run_time("i64", true));
        assert_eq!(bound(plain(), Arg::Int(1), true), run_time("i32", false));
        assert_eq!(bound(plain(), Arg::Int(32), true), run_time("i32", false));
    }

    #[test]
    fn a_float_is_passed_as_its_bits_and_never_specialised() {
        let call = Call::new("kernel", [1; 3]).arg("x", 1.0_f32);
        let (job, values) = bind(&target(Parameter::default()), &call, true).unwrap();
        assert_eq!(
            (json!(job.bindings[0]), values),
            (json!({"type": "fp32", "aligned": false}), vec![Value::Int(0x3f80_0000)])
        );
        let constant = Parameter { constant: true, ..Parameter::default() };
        assert_eq!(bound(constant, Arg::Float(0.5), true), (r#"{"value":0.5}"#.into(), 0));
    }

    #[test]
    fn one_binary_serves_every_batch_size_until_the_final() {
        let at = |batch_size, exact| bound(Parameter::default(), Arg::Varying(batch_size), exact);
        assert!(at(1, false) == at(24, false) && at(24, false) == at(4096, false));
        assert!(at(1, true) != at(24, true) && at(24, true) != at(4096, true));
    }

    #[test]
    fn an_unknown_parameter_takes_what_its_launcher_gives() {
        let bound = |constant, value| {
            let parameter = Parameter { constant, usual: Some(Usual { value }), ..Parameter::default() };
            json!(bind(&target(parameter), &Call::new("kernel", [1; 3]), true).unwrap().0.bindings[0])
        };
        assert_eq!(bound(true, json!(false)), json!({"value": false}));
        assert_eq!(bound(false, json!(null)), json!({"value": null}));
        assert_eq!(bound(false, json!(0)), json!({"type": "i32", "aligned": true}));
    }

    #[test]
    fn an_unknown_parameter_is_named_unless_it_has_a_default() {
        let call = Call::new("kernel", [1; 3]);
        let error = bind(&target(Parameter::default()), &call, true).unwrap_err();
        assert!(error.to_string().contains("kernel has a parameter `x`"), "{error}");
        assert!(bind(&target(Parameter { has_default: true, ..Parameter::default() }), &call, true).is_ok());
    }
}

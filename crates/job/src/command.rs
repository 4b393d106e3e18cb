//! Filling a job in from a server's own command.

use std::collections::BTreeMap;
use std::path::Path;

use tiletune_shapes::{Model, Overrides};
use tiletune_tunecfg::Engine;

use crate::{Error, Job, Server};

impl Job {
    /// Takes the engine, its Python, the model, the layout, the quantisation, LoRA and the batch sizes from a server's
    /// command: `vllm serve …`, `sglang serve …` or `python -m sglang.launch_server …`. Fields that are already set
    /// stay as they are.
    pub fn set_server(&mut self, words: &[String]) -> Result<(), Error> {
        let (command, usual) = (tiletune_engines::Server::parse(words)?, Job::default());
        let (engine, layout) = (command.engine(), command.layout()?);
        match *self.engine.get_or_insert(engine) {
            own if own == engine || own == Engine::Native => {}
            own => return Err(Error::usage(format!("--engine is {own}, and the command after -- starts {engine}"))),
        }
        self.model.get_or_insert_with(|| match command.flag("revision") {
            Some(revision) if !Path::new(command.model()).exists() => format!("{}@{revision}", command.model()),
            _ => command.model().to_owned(),
        });
        if self.python == usual.python {
            self.python = command.python().unwrap_or(usual.python);
        }
        self.tp_size.get_or_insert(layout.tp_size);
        for (own, given) in [
            (&mut self.ep_size, layout.ep_size),
            (&mut self.dp_size, layout.dp_size),
            (&mut self.moe_dp_size, layout.moe_dp_size),
        ] {
            *own = if *own == 1 { given } else { *own };
        }
        self.expert_parallel |= layout.expert_parallel;
        self.dp_attention |= layout.dp_attention;
        self.shared_experts_fusion &= layout.shared_experts_fusion;
        self.moe_dense_tp_size = self.moe_dense_tp_size.or(layout.moe_dense_tp_size);
        self.quantization = self.quantization.take().or(command.flag("quantization"));
        if let Some(lora) = command.lora()?.filter(|_| engine == Engine::Sglang && self.lora.rank.is_none()) {
            self.lora.rank = lora.rank;
        }

        let dtype = command.flag("dtype").and_then(|dtype| match dtype.as_str() {
            "half" | "float16" => Some("dtype=float16".to_owned()),
            "bfloat16" => Some("dtype=bfloat16".to_owned()),
            _ => None,
        });
        let fields = command.overrides().into_iter().flat_map(|(name, value)| match value {
            serde_json::Value::Object(inner) if name == "text_config" => inner.into_iter().collect(),
            value => vec![(name, value)],
        });
        for assignment in fields.map(|(name, value)| format!("{name}={value}")).chain(dtype) {
            // A field that is not read here has no bearing on a shape.
            if Model::from_overrides(Overrides::default().set(&assignment)?).is_ok() {
                self.overrides.set(&assignment)?;
            }
        }
        self.server = Some(Server { command, asked: BTreeMap::new(), only: None });
        Ok(())
    }

    #[doc(hidden)]
    pub fn server(&self) -> Result<&Server, Error> {
        self.server.as_ref().ok_or_else(|| Error::usage("the server's own command must follow --"))
    }

    /// The same job, with a change to what is known of its server.
    #[doc(hidden)]
    pub fn with_server(&self, change: impl FnOnce(&mut Server)) -> Self {
        let mut job = self.clone();
        job.server.as_mut().map(change);
        job
    }
}

//! A real Prometheus that scrapes a drover every second.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::drover::Drover;
use crate::ports::Port;
use crate::process::Process;
use crate::{Lab, http, tools};

pub struct Prometheus {
    _process: Arc<Process>,
    port: Port,
}

impl Prometheus {
    pub async fn start(lab: &Lab, drover: &Drover) -> Result<Self> {
        let target = drover.metrics_url().replace("http://", "").replace("/metrics", "");
        let job = json!({"job_name": "drover", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]});
        let config = lab.write("prometheus.json", json!({"scrape_configs": [job]}).to_string())?;
        let port = Port::reserve()?;
        let program = tools::cached("validators/prometheus/usr/bin/prometheus", "hack/validators")?;
        let mut command = lab.sandbox.command(program);
        command.arg("--config.file").arg(config).arg("--storage.tsdb.path=prometheus");
        command.arg(format!("--web.listen-address={}", port.address()));
        let prometheus = Self { _process: lab.sandbox.spawn("prometheus", &mut command)?, port };
        lab.until("Prometheus has scraped drover", async || prometheus.query("up == 1").await).await?;
        Ok(prometheus)
    }

    /// The labels and the value of each series. Fails if there is none, or if a value is not a number.
    pub async fn query(&self, expression: &str) -> Result<Vec<(Value, f64)>> {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("query", expression).finish();
        let reply = http::get(&format!("http://{}/api/v1/query?{query}", self.port.address())).await?;
        let reply: Value = serde_json::from_slice(reply.body())?;
        let series = reply["data"]["result"].as_array().into_iter().flatten();
        let sample = |it: &Value| Ok((it["metric"].clone(), it["value"][1].as_str().unwrap_or_default().parse()?));
        let samples = series.map(sample).collect::<Result<Vec<(Value, f64)>>>()?;
        ensure!(!samples.is_empty() && samples.iter().all(|(_, value)| value.is_finite()), "{expression} gave {reply}");
        Ok(samples)
    }
}

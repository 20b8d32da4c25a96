//! Ballista's extension codec for our steps. It refuses a plan from another version of accrete.

use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::DATAFUSION_VERSION;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};

use super::{Plan, Site, StepExec};
use crate::distributed::failure::Failure;
use crate::error::Error;

/// Tells our steps from Ballista's own nodes.
const PREFIX: &str = "accrete ";

/// Versions must be equal: the steps' format is not stable, and rows must hash alike everywhere.
fn version() -> String {
    let own = env!("CARGO_PKG_VERSION");
    format!("{PREFIX}{own} with DataFusion {DATAFUSION_VERSION}")
}

/// A step is a line with the version, and then JSON. Ballista encodes its own nodes.
#[derive(Debug)]
pub(in crate::distributed) struct Codec(pub Arc<Site>);

pub(in crate::distributed) fn to_bytes(plan: Plan, site: &Arc<Site>) -> Result<Vec<u8>> {
    Ok(physical_plan_to_bytes_with_extension_codec(plan, &Codec(site.clone()))?.into())
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        node: Plan,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(step) = node.downcast_ref::<StepExec>() else {
            return BallistaPhysicalExtensionCodec::default().try_encode(node, bytes, converter);
        };
        bytes.extend(version().bytes().chain([b'\n']));
        Ok(serde_json::to_writer(bytes, &step.spec).map_err(Error::internal)?)
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        if !bytes.starts_with(PREFIX.as_bytes()) {
            return BallistaPhysicalExtensionCodec::default()
                .try_decode(bytes, inputs, context, converter);
        }
        let mut lines = bytes.splitn(2, |byte| *byte == b'\n');
        let theirs = String::from_utf8_lossy(lines.next().unwrap_or_default());
        if theirs != version() {
            let (site, ours) = (&self.0.name, version());
            let cause = format!(
                "{site} runs {ours}, and was sent a plan by {theirs}; run the same version of accrete everywhere"
            );
            return Err(Failure::Refused(cause).into());
        }
        let spec = serde_json::from_slice(lines.next().unwrap_or_default());
        let spec = spec.map_err(Error::internal)?;
        Ok(Arc::new(StepExec::of(spec, inputs.to_vec(), &self.0)))
    }
}

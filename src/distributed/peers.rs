//! Connections to executors, from which the driver and other executors fetch rows.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;
use parking_lot::Mutex;
use tonic::transport::Endpoint;

use super::settings::MESSAGE_BYTES;

const TIMEOUT: Duration = Duration::from_secs(10);
/// HTTP/2's flow-control window. The default would leave a fast network idle.
const WINDOW: u32 = 16 << 20;

/// A client with keep-alives, so that it gives up on a silent executor. Ballista's own would wait for ever.
pub(super) async fn connect(host: &str, port: u16) -> Result<BallistaClient> {
    let keep_alive = |endpoint: Endpoint| {
        let endpoint = endpoint.connect_timeout(TIMEOUT).tcp_nodelay(true);
        Ok(endpoint
            .http2_keep_alive_interval(TIMEOUT)
            .keep_alive_timeout(2 * TIMEOUT))
    };
    let keep_alive = Some(Arc::new(BallistaConfigGrpcEndpoint::new(Arc::new(
        keep_alive,
    ))));
    BallistaClient::try_new(
        host,
        port,
        MESSAGE_BYTES,
        false,
        keep_alive,
        1,
        0,
        WINDOW,
        WINDOW,
    )
    .await
}

type Idle = HashMap<(String, u16), Vec<BallistaClient>>;

/// Keeps connections for the next fetch, since a large shuffle would use up the machine's ports.
/// Ballista's pool is not public.
#[derive(Default)]
pub(super) struct ClientPool(Arc<Mutex<Idle>>);

impl fmt::Debug for ClientPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClientPool")
    }
}

#[async_trait]
impl BallistaClientPool for ClientPool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        _: &GrpcClientConfig,
        _: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        let (idle, key) = (self.0.clone(), (host.to_owned(), port));
        let kept = idle.lock().get_mut(&key).and_then(Vec::pop);
        let client = match kept {
            Some(client) => client,
            None => connect(host, port).await?,
        };
        let put_back = move |client| idle.lock().entry(key).or_default().push(client);
        Ok(PooledClient::new(client, Box::new(put_back)))
    }

    async fn evict_idle(&self) {
        self.0.lock().clear();
    }
}

//! A block whose two sublayers each read a weighted sum of the residual streams, and write to all of them.

use anyhow::Result;
use vlft_ops::{Connections, STREAM_WEIGHTS, STREAMS, Tape, Tensor, Var, Weight};
use vlft_weights::Role;

use super::config::DecoderConfig;
use super::delta_attention::DeltaAttention;
use super::experts::Experts;
use super::latent_attention::LatentAttention;
use crate::layers::{Block, Context, GatedMlp, HiddenStates, Norm};
use crate::registry::{Destination, Scope, Slot};

struct HyperConnection {
    matrix: Slot<Weight>,
    connections: Connections<Slot<Tensor>>,
}

impl HyperConnection {
    fn new(scope: &Scope, DecoderConfig { common, own }: &DecoderConfig) -> Self {
        let shape = [STREAM_WEIGHTS, STREAMS * common.hidden_size];
        let connections = Connections {
            scales: scope.at("scale").vector(3),
            biases: scope.at("base").vector(STREAM_WEIGHTS),
            norm_eps: common.rms_norm_eps,
            eps: own.hc_eps,
            iterations: own.hc_sinkhorn_iters,
        };
        Self { matrix: scope.at("fn").declare(&shape, Role::Plain, Destination::Matrix), connections }
    }

    /// The sublayer's input, and the stream weights.
    fn read(&self, tape: &Tape, x: &Var) -> Result<[Var; 2]> {
        let Connections { scales, biases, norm_eps, eps, iterations } =
            self.connections.map(|slot| slot.loaded().cloned());
        let connections = Connections { scales: scales?, biases: biases?, norm_eps, eps, iterations };
        tape.read_streams(x, self.matrix.loaded()?, connections)
    }
}

enum Attention {
    Delta(Box<DeltaAttention>),
    Latent(Box<LatentAttention>),
}

enum FeedForward {
    Dense(GatedMlp),
    Sparse(Box<Experts>),
}

pub(super) struct StreamsBlock {
    /// One of each for each sublayer.
    connections: [HyperConnection; 2],
    norms: [Norm; 2],
    attention: Attention,
    feed_forward: FeedForward,
}

impl StreamsBlock {
    pub(super) fn new(scope: &Scope, config: &DecoderConfig, layer: usize) -> Result<Self> {
        let hidden_size = config.common.hidden_size;
        let attention = match config.has_delta_rule(layer) {
            true => Attention::Delta(DeltaAttention::new(&scope.at("self_attn"), config)?.into()),
            false => Attention::Latent(LatentAttention::new(&scope.at("self_attn"), config).into()),
        };
        let feed_forward = match config.has_experts(layer) {
            true => FeedForward::Sparse(Experts::new(&scope.at("mlp"), config).into()),
            false => {
                let mlp = GatedMlp::new(&scope.at("mlp"), hidden_size, config.common.intermediate_size()?, false);
                FeedForward::Dense(mlp.with_activation(config.activation()))
            }
        };
        let norm = |name| Norm::rms(&scope.at(name), hidden_size, config.common.rms_norm_eps);
        Ok(Self {
            connections: ["attn_hc", "ffn_hc"].map(|name| HyperConnection::new(&scope.at(name), config)),
            norms: ["input_layernorm", "post_attention_layernorm"].map(norm),
            attention,
            feed_forward,
        })
    }

    fn attend(&self, context: &Context, x: &Var) -> Result<Var> {
        let Context { tape, sequences, .. } = context;
        let [input, weights] = self.connections[0].read(tape, x)?;
        let input = self.norms[0].forward(tape, &input)?;
        let output = match &self.attention {
            Attention::Delta(attention) => attention.forward(context, &input)?,
            Attention::Latent(attention) => attention.forward(context, &input)?,
        };
        tape.write_streams(&sequences.output_rows(tape, x)?, output, sequences.output_rows(tape, &weights)?)
    }

    fn feed_forward(&self, tape: &Tape, x: &Var) -> Result<Var> {
        let [input, weights] = self.connections[1].read(tape, x)?;
        let output = match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.forward(tape, self.norms[1].forward(tape, &input)?, None)?,
            FeedForward::Sparse(experts) => experts.forward(tape, &input, &self.norms[1])?,
        };
        tape.write_streams(x, output, weights)
    }
}

impl Block for StreamsBlock {
    fn forward(&self, context: &Context, mut states: HiddenStates) -> Result<HiddenStates> {
        states.x = self.attend(context, &states.x)?;
        states.x = self.feed_forward(context.tape, &states.x)?;
        Ok(states)
    }
}

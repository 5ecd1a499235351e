//! Continuous batching. A request joins as soon as there is room for it, and leaves when it is done.
//! Each step decodes a token of every answer, and fills the rest of its rows with chunks of prompts.

use anyhow::{Result, ensure};

use crate::llama::likeliest;
use crate::runner::Runner;

/// The sequence of the cache that holds what all prompts begin with. The others are forked from it.
const PREFIX: usize = 0;

pub struct Request {
    pub prompt: Vec<u32>,
    /// The most tokens to answer with.
    pub most: usize,
}

/// What serving took.
#[derive(Debug, Default)]
pub struct Totals {
    pub steps: usize,
    /// The tokens that went through the model.
    pub tokens: usize,
    pub prefix_tokens: usize,
    pub most_sequences: usize,
    pub most_pages: usize,
}

/// A request that has a sequence of the cache.
struct Running {
    request: usize,
    /// Its prompt, and its answer so far.
    text: Vec<u32>,
    /// The pages that it may come to need for itself.
    reserved: usize,
}

/// Answers greedily, up to the token `end`. `emit` gets a request's number, a token and its logits.
/// The cache must be empty, and is so again afterwards.
pub fn serve(
    runner: &mut Runner,
    requests: &[Request],
    end: Option<u32>,
    mut emit: impl FnMut(usize, u32, Vec<f32>),
) -> Result<Totals> {
    let (bounds, prefix) = (runner.bounds, common_prefix(requests));
    let mut totals = Totals {
        prefix_tokens: prefix.len(),
        ..Totals::default()
    };
    let mut unreserved = (bounds.pages).saturating_sub(prefix.len().div_ceil(bounds.page_size));
    // The prefix's last page is copied, unless it is full.
    let pages_for = |request: &Request| {
        (request.prompt.len() + request.most).div_ceil(bounds.page_size)
            - prefix.len() / bounds.page_size
    };
    for (number, request) in requests.iter().enumerate() {
        let (prompt, most, pages) = (request.prompt.len(), request.most, pages_for(request));
        ensure!(
            prompt > 0 && most > 0 && prompt + most <= bounds.length && pages <= unreserved,
            "request {number} has {prompt} + {most} tokens in {pages} pages, but there is room for {} in {unreserved}",
            bounds.length
        );
    }
    ensure!(
        bounds.sequences > 1 && bounds.step_tokens > 0,
        "the bounds leave no room for a request"
    );

    for chunk in prefix.chunks(bounds.step_tokens) {
        let mut counts = vec![0; bounds.sequences];
        counts[PREFIX] = chunk.len();
        runner.step(chunk, &counts, &[])?;
        totals.count(runner, &counts);
    }

    let mut waiting = requests.iter().enumerate().peekable();
    let mut running = Vec::from_iter((0..bounds.sequences).map(|_| None::<Running>));
    loop {
        for (sequence, place) in running.iter_mut().enumerate().skip(PREFIX + 1) {
            let fits = |(_, request): &(usize, &Request)| {
                place.is_none() && pages_for(request) <= unreserved
            };
            if let Some((number, request)) = waiting.next_if(fits) {
                (runner.cache).fork(&runner.stream, PREFIX, sequence, prefix.len())?;
                unreserved -= pages_for(request);
                *place = Some(Running {
                    request: number,
                    text: request.prompt.clone(),
                    reserved: pages_for(request),
                });
            }
        }

        let unread = Vec::from_iter(
            running
                .iter()
                .zip(runner.cache.lengths())
                .map(|(place, &cached)| place.as_ref().map_or(&[][..], |own| &own.text[cached..])),
        );
        let counts = share_out(bounds.step_tokens, &unread);
        let (mut tokens, mut wanted, mut caught_up) = (Vec::new(), Vec::new(), Vec::new());
        for (sequence, (unread, &count)) in unread.iter().zip(&counts).enumerate() {
            tokens.extend(&unread[..count]);
            if count > 0 && count == unread.len() {
                wanted.push(tokens.len() as u32 - 1);
                caught_up.push(sequence);
            }
        }
        if tokens.is_empty() {
            runner.cache.truncate(&runner.stream, PREFIX, 0)?;
            return Ok(totals);
        }
        let logits = runner.step(&tokens, &counts, &wanted)?;
        totals.count(runner, &counts);

        for (sequence, logits) in caught_up.into_iter().zip(logits) {
            let own = running[sequence].as_mut().expect("it had tokens");
            ensure!(
                logits.iter().all(|logit| logit.is_finite()),
                "the model overflowed its type"
            );
            let (token, request) = (likeliest(&logits), &requests[own.request]);
            own.text.push(token);
            emit(own.request, token, logits);
            if Some(token) == end || own.text.len() == request.prompt.len() + request.most {
                unreserved += own.reserved;
                running[sequence] = None;
                runner.cache.truncate(&runner.stream, sequence, 0)?;
            }
        }
    }
}

/// It leaves each prompt a token of its own, whose logits begin the answer.
fn common_prefix(requests: &[Request]) -> &[u32] {
    let mut prefix = requests.first().map_or(&[][..], |first| &first.prompt);
    for Request { prompt, .. } in requests {
        let but_last = &prompt[..prompt.len().saturating_sub(1)];
        prefix = &prefix[..prefix
            .iter()
            .zip(but_last)
            .take_while(|(a, b)| a == b)
            .count()];
    }
    prefix
}

/// How many of a step's rows each sequence gets. Those that want the fewest, the decodes, go first.
fn share_out(mut rows: usize, unread: &[&[u32]]) -> Vec<usize> {
    let (mut order, mut counts) = (Vec::from_iter(0..unread.len()), vec![0; unread.len()]);
    order.sort_by_key(|&sequence| unread[sequence].len());
    for sequence in order {
        counts[sequence] = unread[sequence].len().min(rows);
        rows -= counts[sequence];
    }
    counts
}

impl Totals {
    fn count(&mut self, runner: &Runner, counts: &[usize]) {
        let pages = runner.bounds.pages - runner.cache.free_pages().unwrap_or(0);
        self.steps += 1;
        self.tokens += counts.iter().sum::<usize>();
        self.most_sequences = (self.most_sequences).max(counts.iter().filter(|&&n| n > 0).count());
        self.most_pages = self.most_pages.max(pages);
    }
}

//! Branches, calls and barriers.

use super::collective::together;
use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::operation;
use crate::decode::translate::Scope;
use crate::error::{ensure, error};
use crate::machine::{Action, Guard, WARP_SIZE};
use crate::ptx::{Literal, Operand, Type};

pub(super) fn branch(d: &mut Decoder) -> Result {
    d.take("uni");
    let [Operand::Name(label)] = d.exactly()? else { return Err(error!(Unsupported, "only to a label")) };
    let label = d.kernel.label(label)?;
    d.emit_action(&[], &[], Action::Branch(label));
    Ok(())
}

pub(super) fn leave(d: &mut Decoder, only_function: bool) -> Result {
    d.take("uni");
    let caller = d.kernel.returns.last().filter(|_| only_function);
    d.emit_action(&[], &[], caller.map_or(Action::Exit, |&label| Action::Branch(label)));
    Ok(())
}

/// An instruction that is a fault if it is reached.
pub(super) fn fail(d: &mut Decoder, message: String) -> Result {
    d.emit(
        &[],
        &[],
        operation(move |_, _, _, active| Err(error!(Fault, "lane {}: {message}", active.trailing_zeros()))),
    );
    Ok(())
}

pub(super) fn call(d: &mut Decoder) -> Result {
    d.take("uni");
    let (results, name, arguments): (&[_], _, &[_]) = match d.operands {
        [Operand::List(results), Operand::Name(name), Operand::List(arguments)] => (results, *name, arguments),
        [Operand::List(results), Operand::Name(name)] => (results, name, &[]),
        [Operand::Name(name), Operand::List(arguments)] => (&[], name, arguments),
        [Operand::Name(name)] => (&[], name, &[]),
        _ => return Err(error!(Unsupported, "only direct calls")),
    };
    if name == "__assertfail" {
        return fail(d, "an assertion failed".to_owned());
    }
    let function = d.kernel.source.function(name).ok_or_else(|| error!(Unsupported, "unknown function {name}"))?;
    let counts_match = (results.len(), arguments.len()) == (function.results.len(), function.parameters.len());
    ensure!(counts_match, Invalid, "the wrong number of arguments for {name}");
    let mut scope = Scope::new();
    for (formal, actual) in function.results.iter().chain(&function.parameters).zip(results.iter().chain(arguments)) {
        let Operand::Name(actual) = actual else { return Err(error!(Unsupported, "{actual:?} as an argument")) };
        scope.insert(formal.name.clone(), d.kernel.lookup(actual)?);
    }

    let after = d.kernel.builder.new_label();
    if let Some(guard) = d.guard {
        d.guard = Some(Guard { negated: !guard.negated, ..guard });
        d.emit_action(&[], &[], Action::Branch(after));
    }
    d.kernel.inline(function, scope)?;
    d.kernel.builder.place_label(after);
    Ok(())
}

pub(super) fn barrier(d: &mut Decoder) -> Result {
    if d.take("warp") {
        let [members] = d.exactly()?;
        return together(d, &[], &[], members, operation(|_, _, _, _| Ok(())));
    }
    d.take("cta");
    d.take("aligned");
    match (d.require(&["sync", "red"])?, d.operands) {
        ("sync", [Operand::Literal(Literal::Integer(0))]) => d.emit_action(&[], &[], Action::Barrier),
        ("red", [result, Operand::Literal(Literal::Integer(0)), predicate]) => reduce(d, result, predicate)?,
        _ => return Err(error!(Unsupported, "only barrier 0, for the whole block")),
    }
    Ok(())
}

/// `bar.red`: vote, wait, and read the count.
fn reduce(d: &mut Decoder, result: &Operand, predicate: &Operand) -> Result {
    let name = d.require(&["popc", "and", "or"])?;
    let ty = d.take_type()?;
    let vote = operation(|warp, block, args, active| {
        let yes = warp.registers.mask(args[0]);
        block.votes.yes += (active & yes).count_ones();
        block.votes.no += (active & !yes).count_ones();
        Ok(())
    });
    let count = operation(move |warp, block, args, active| {
        let value = match name {
            "popc" => block.last_votes.yes,
            "and" => (block.last_votes.no == 0).into(),
            _ => (block.last_votes.yes != 0).into(),
        };
        warp.registers.write(args[0], active, [value; WARP_SIZE]);
        Ok(())
    });
    let predicate = d.input(predicate, Type::Pred)?;
    let result = d.output(result, ty)?;
    d.emit(&[], &[predicate], vote);
    d.emit_action(&[], &[], Action::Barrier);
    d.emit(&[result], &[], count);
    Ok(())
}

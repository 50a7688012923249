//! Parses the body of a function.

use super::lexer::{Lexer, Literal};
use super::{Type, Variable};
use crate::Result;

pub(crate) enum Statement<'a> {
    Registers(Type, Vec<String>),
    Variable(Variable),
    Label(&'a str),
    Scope(Vec<Statement<'a>>),
    Instruction(Instruction<'a>),
}

pub(crate) struct Instruction<'a> {
    pub(crate) line: u32,
    pub(crate) guard: Option<Operand<'a>>,
    /// The opcode with its modifiers, as in `ld.global.u32`.
    pub(crate) opcode: &'a str,
    pub(crate) operands: Vec<Operand<'a>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Operand<'a> {
    /// A register, variable, label or function, or `_`.
    Name(&'a str),
    Literal(Literal),
    /// `!p`
    Not(&'a str),
    /// `{a, b}`, a call's `(a, b)`, or the two results `a|b`.
    List(Vec<Operand<'a>>),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, u64),
}

pub(super) fn parse<'a>(lexer: &mut Lexer<'a>) -> Result<Vec<Statement<'a>>> {
    let mut statements = Vec::new();
    lexer.expect("{")?;
    while !lexer.take_if("}") {
        match lexer.peek() {
            ".loc" => lexer.skip_line(),
            ";" => _ = lexer.take(),
            ".pragma" => {
                lexer.take();
                lexer.list(";", |lexer| Ok(lexer.take()))?;
            }
            "{" => statements.push(Statement::Scope(parse(lexer)?)),
            ".reg" => statements.push(registers(lexer)?),
            ".shared" | ".local" | ".param" => statements.push(Statement::Variable(Variable::parse(lexer)?)),
            _ => statements.push(label_or_instruction(lexer)?),
        }
    }
    Ok(statements)
}

fn registers<'a>(lexer: &mut Lexer<'a>) -> Result<Statement<'a>> {
    lexer.take();
    let ty = lexer.directive(Type::parse).ok_or_else(|| lexer.unexpected())?;
    let names = lexer.list(";", |lexer| {
        let name = lexer.name()?;
        if !lexer.take_if("<") {
            return Ok(vec![name.to_owned()]);
        }
        let count = lexer.integer()?;
        lexer.expect(">")?;
        Ok((0..count).map(|index| format!("{name}{index}")).collect())
    })?;
    Ok(Statement::Registers(ty, names.into_iter().flatten().collect()))
}

fn label_or_instruction<'a>(lexer: &mut Lexer<'a>) -> Result<Statement<'a>> {
    let line = lexer.line();
    let guard = if lexer.take_if("@") { Some(operand(lexer)?) } else { None };
    let opcode = lexer.name()?;
    if guard.is_none() && lexer.take_if(":") {
        return Ok(Statement::Label(opcode));
    }
    Ok(Statement::Instruction(Instruction { line, guard, opcode, operands: lexer.list(";", operand)? }))
}

fn operand<'a>(lexer: &mut Lexer<'a>) -> Result<Operand<'a>> {
    if lexer.take_if("{") {
        let mut elements = lexer.list("}", operand)?;
        // Inline assembly often puts a lone register in braces.
        Ok(if elements.len() == 1 { elements.remove(0) } else { Operand::List(elements) })
    } else if lexer.take_if("(") {
        Ok(Operand::List(lexer.list(")", operand)?))
    } else if lexer.take_if("[") {
        let base = operand(lexer)?;
        let offset = if lexer.take_if("+") { lexer.integer()? } else { 0 };
        lexer.expect("]")?;
        Ok(Operand::Address(Box::new(base), offset))
    } else if lexer.take_if("!") {
        Ok(Operand::Not(lexer.name()?))
    } else if lexer.take_if("WARP_SZ") {
        Ok(Operand::Literal(Literal::Integer(32)))
    } else if lexer.at_name() {
        let name = Operand::Name(lexer.take());
        Ok(if lexer.take_if("|") { Operand::List(vec![name, Operand::Name(lexer.name()?)]) } else { name })
    } else {
        Ok(Operand::Literal(lexer.literal()?))
    }
}

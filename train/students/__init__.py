"""Each kind of head in the form that is trained: batched, differentiable, and started from the target's weights."""

from foretree.train.students.base import Student
from foretree.train.students.dspark import DSparkStudent
from foretree.train.students.eagle3 import Eagle3Student
from foretree.train.students.staged import MedusaStudent, MlpStudent

STUDENTS: dict[str, type[Student]] = {
    "eagle3": Eagle3Student,
    "dspark": DSparkStudent,
    "medusa": MedusaStudent,
    "mlp": MlpStudent,
}
